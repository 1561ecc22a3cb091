"""What the check runs on: a device, models with random weights, and a clock."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from ace_kernels import PAGE_TOKENS, STATE, Backend, Pools
from ace_kernels.batch import Indices
from ace_kernels.checking import TOLERANCES
from ace_kernels.gpu.backend import TritonBackend
from ace_kernels.quantization import Quantization
from workers.engine.models import Model, ModelConfig
from workers.engine.models.random_tensors import RandomTensors

Rows = Iterator[tuple[str, ...]]  # Of a table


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

    def require_agreement(self, *errors: float) -> None:
        if not all(error <= TOLERANCES[self.dtype] for error in errors):  # NaN fails too.
            raise ArithmeticError(f"an error is above {TOLERANCES[self.dtype]}")

    def model(
        self,
        config: ModelConfig,
        quantization: Quantization = "none",
        backend: Backend[Any, Any] | None = None,
    ) -> Model:
        tensors = RandomTensors(norm_offset=config.norm_offset, device=self.device)
        return Model(config, tensors, backend or self.triton(), quantization)

    def prefill(self, model: Model, pools: Pools, pages: Indices, start: int, end: int) -> Tensor:
        """A fixed prompt's tokens from `start` to `end`, in chunks; the last one's logits."""
        tokens = _prompt(model.config.vocab_size, end)
        for at in range(start, end, self.chunk_tokens):
            part = tokens[at : at + self.chunk_tokens]
            chunk = model.chunk(part, at, pages, logits=int(at + len(part) == end))
            logits = model.forward([chunk], pools)
        return logits.cpu()

    def seconds(self, run: Callable[[], object]) -> float:
        """The median time of `run`. On a GPU, a first run that may compile is not counted."""
        times = []
        for _ in range(self.rounds + (self.device != "cpu")):
            start = time.perf_counter()
            run()
            if self.device != "cpu":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[-self.rounds :])

    def kernel_seconds(self, run: Callable[[], object]) -> float:
        """The time of `run` without launch overhead, from a CUDA graph."""
        if self.device == "cpu":
            return self.seconds(run)
        torch.cuda.synchronize()  # Triton times on a stream of its own.
        return float(do_bench_cudagraph(run, return_mode="median")) / 1000


@functools.cache
def _prompt(vocabulary: int, tokens: int) -> Indices:
    return np.random.default_rng(0).integers(vocabulary, size=tokens, dtype=np.int32)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}"


def page_tables(sequences: int, tokens: int) -> Indices:
    """Page tables with shuffled pages, as in a pool that has been in use."""
    pages = -(-tokens // PAGE_TOKENS)
    shuffled = np.random.default_rng(0).permutation(sequences * pages)
    return shuffled.astype(np.int32).reshape(-1, pages)


def pools_for(model: Model, tables: Indices) -> Pools:
    slots = dict.fromkeys(model.config.shapes, tables.size * PAGE_TOKENS)
    return model.new_pools(slots | {STATE: len(tables)})


def slots_of(pages: Indices, tokens: int) -> Indices:
    slots = pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
    return slots.ravel()[:tokens].astype(np.int32)
