"""What the check runs on: a device, models with random weights, and a clock."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels import PAGE_TOKENS, STATE, Backend, Pools
from kernels.batch import Indices
from kernels.gpu.backend import TritonBackend
from kernels.gpu.graphs import Recorder
from kernels.quantization import Quantization
from workers.engine.models import Model, ModelConfig
from workers.engine.models.random_tensors import RandomTensors


@dataclass(frozen=True, slots=True)
class Rig:
    device: str
    dtype: str
    models: Mapping[str, ModelConfig]
    contexts: tuple[int, ...]
    chunk_tokens: int
    new_tokens: int  # After a cached prefix
    streams: int
    rounds: int

    def triton(self) -> TritonBackend:
        return TritonBackend(getattr(torch, self.dtype), self.device, graphs=True)

    def model(
        self,
        config: ModelConfig,
        quantization: Quantization = "none",
        backend: Backend[Any, Any] | None = None,
    ) -> Model:
        tensors = RandomTensors(device=self.device)
        return Model(config, tensors, backend or self.triton(), quantization)

    def prefill(self, model: Model, pools: Pools, pages: Indices, start: int, end: int) -> Tensor:
        """A fixed prompt's tokens from `start` to `end`, in chunks; the last one's logits."""
        tokens = np.random.default_rng(0).integers(
            model.config.vocab_size, size=end, dtype=np.int32
        )
        for at in range(start, end, self.chunk_tokens):
            part = tokens[at : at + self.chunk_tokens]
            logits = model.forward(
                [model.chunk(part, at, pages, int(at + len(part) == end))], pools
            )
        return logits.cpu()

    def seconds(self, run: Callable[[], object]) -> float:
        """The median, after a run that is not counted."""
        times = []
        for _ in range(1 + self.rounds):
            start = time.perf_counter()
            run()
            if self.device != "cpu":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def kernel_seconds(self, run: Callable[[], object]) -> float:
        """Without Python's time to launch."""
        return self.seconds(run if self.device == "cpu" else Recorder()(run))


def page_tables(sequences: int, tokens: int) -> Indices:
    """Shuffled, as in a pool that has been in use."""
    pages = -(-tokens // PAGE_TOKENS)
    return (
        np.random.default_rng(0).permutation(sequences * pages).astype(np.int32).reshape(-1, pages)
    )


def pools_for(model: Model, tables: Indices) -> Pools:
    slots = dict.fromkeys(model.config.shapes, tables.size * PAGE_TOKENS)
    return model.new_pools(slots | {STATE: len(tables)})


def slots_of(pages: Indices, tokens: int) -> Indices:
    return (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS, dtype=np.int32)).ravel()[:tokens]
