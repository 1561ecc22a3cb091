"""What the check runs on: a device, models with random weights, sizes, and a clock."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.testing import do_bench_cudagraph

from ace_kernels import PAGE_TOKENS, STATE, Backend, Pools
from ace_kernels.batch import Indices
from ace_kernels.gpu.attention_case import Setting
from ace_kernels.gpu.backend import TritonBackend
from ace_kernels.gpu.features import tuned_backend
from ace_kernels.gpu.trial import Outcome, Workload, candidates
from ace_kernels.quantization import KVDType, Quantization
from workers.engine.gpu_check import shapes
from workers.engine.models import Model, ModelConfig
from workers.engine.models.random_tensors import RandomTensors
from workers.engine.models.self_check import error_against_reference

Rows = Iterator[tuple[str, ...]]  # Of a table

RESERVED_BYTES = 6 << 30  # For the embedding and the head, activations, graphs and CUDA itself.
LAYER_BYTES = 900 << 20  # One layer of the 8B model, with its part of the pool.


class NoGpuError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Sizes:
    """The defaults are for a GPU."""

    context: int = 8000  # A prefix that is cached or shared.
    long_context: int = 32_000
    chunk_tokens: int = 4096
    new_tokens: int = 30  # After a cached prefix.
    streams: tuple[int, ...] = (1, 32, 256)
    sharing_streams: int = 128
    steps: int = 100  # The decode steps that are timed.
    pool_tokens: int = 98_304
    rounds: int = 5
    square: int = 8192  # The side of the matrices that find the card's limits.
    trial: Workload = field(default_factory=Workload)


@dataclass(frozen=True, slots=True)
class Formats:
    weights: Quantization = "none"
    kv_dtype: KVDType = "auto"

    def __str__(self) -> str:
        weights = "16-bit" if self.weights == "none" else self.weights
        return weights + (", fp8 KV" if self.kv_dtype == "fp8" else "")


PLAIN, FP8 = Formats(), Formats("fp8", "fp8")


@dataclass(frozen=True, slots=True)
class Rig:
    device: str
    dtype: torch.dtype
    models: Mapping[str, ModelConfig]  # The first is the one that is timed.
    sizes: Sizes
    figures: dict[str, float] = field(default_factory=dict)  # What the parts so far measured.

    @property
    def timed(self) -> ModelConfig:
        return next(iter(self.models.values()))

    def setting(self, config: ModelConfig, kv_dtype: KVDType = "auto") -> Setting:
        return Setting(self.device, self.dtype, kv_dtype, config.attention())

    def fastest_prefill(self) -> Outcome | None:
        setting = self.setting(self.timed)
        tried = candidates(setting, setting.capability)
        passed = [
            Outcome(each, self.figures[str(each)]) for each in tried if str(each) in self.figures
        ]
        return max(passed, key=lambda outcome: outcome.teraflops, default=None)

    def backend(self, config: ModelConfig, formats: Formats) -> tuple[TritonBackend, list[str]]:
        """As an engine would choose it, with the features that failed their self-check."""
        check = functools.partial(
            error_against_reference, config, formats.weights, kv_dtype=formats.kv_dtype
        )
        backend, problems = tuned_backend(
            self.setting(config, formats.kv_dtype),
            config.matrix_format(formats.weights),
            self.fastest_prefill()
            if config.attention().head_dim == self.timed.attention().head_dim
            else None,
            None if self.device == "cpu" else check,  # It would take the interpreter minutes.
        )
        if backend is None:
            raise ArithmeticError("; ".join(problems))
        return backend, problems

    def model(self, config: ModelConfig, formats: Formats, backend: Backend[Any, Any]) -> Model:
        tensors = RandomTensors(norm_offset=config.norm_offset, device=self.device, fp8=config.fp8)
        return Model(config, tensors, backend, formats.weights)

    def prefill(self, model: Model, pools: Pools, pages: Indices, start: int, end: int) -> Tensor:
        """A fixed prompt's tokens from `start` to `end`, in chunks; the last one's logits."""
        tokens = _prompt(model.config.vocab_size, end)
        for at in range(start, end, self.sizes.chunk_tokens):
            part = tokens[at : at + self.sizes.chunk_tokens]
            chunk = model.chunk(part, at, pages, logits=int(at + len(part) == end))
            logits = model.forward([chunk], pools)
        return logits.cpu()

    def seconds(self, run: Callable[[], object], rounds: int | None = None) -> float:
        """The median time of `run`. On a GPU, a first run that may compile is not counted."""
        times, rounds = [], rounds or self.sizes.rounds
        for _ in range(rounds + (self.device != "cpu")):
            start = time.perf_counter()
            run()
            if self.device != "cpu":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[-rounds:])

    def kernel_seconds(self, run: Callable[[], object]) -> float:
        """The time of `run` without launch overhead, from a CUDA graph."""
        if self.device == "cpu":
            return self.seconds(run)
        torch.cuda.synchronize()  # Triton times on a stream of its own.
        return float(do_bench_cudagraph(run, return_mode="median")) / 1000


def find_rig() -> Rig:
    """The first GPU that torch sees. With TRITON_INTERPRET=1, a tiny model on the CPU."""
    if triton.knobs.runtime.interpret:
        trial = Workload((), ((0, 9), (1, 10)))
        return Rig(
            "cpu",
            torch.float32,
            shapes.SMALL,
            Sizes(17, 20, 18, 1, (1, 2), 2, 1, 512, 1, 64, trial),
        )
    if not torch.cuda.is_available():
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        raise NoGpuError(
            f"Torch {torch.__version__}, built for {built}, sees no GPU. The check needs an NVIDIA "
            "GPU, its driver, and a CUDA build of torch."
        )
    card = torch.cuda.get_device_properties("cuda")
    (name, timed), *others = shapes.REAL.items()
    layers = max((card.total_memory - RESERVED_BYTES) // LAYER_BYTES, 1)
    if layers < len(timed.layers):
        name, timed = f"{name}, {layers} of its layers", timed.with_layers(timed.layers[:layers])
    dtype = torch.bfloat16 if card.major >= 8 else torch.float16
    return Rig("cuda", dtype, {name: timed, **dict(others)}, Sizes())


def require_agreement(error: float, tolerance: float) -> None:
    if not error <= tolerance:  # NaN fails too.
        raise ArithmeticError(f"the error of {error:.1e} is above {tolerance}")


@functools.cache
def _prompt(vocabulary: int, tokens: int) -> Indices:
    return np.random.default_rng(0).integers(vocabulary, size=tokens, dtype=np.int32)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}"


def pools_for(model: Model, tables: Indices) -> Pools:
    slots = dict.fromkeys(model.config.shapes, tables.size * PAGE_TOKENS)
    return model.new_pools(slots | {STATE: len(tables)})


def slots_of(pages: Indices, tokens: int) -> Indices:
    slots = pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
    return slots.ravel()[:tokens].astype(np.int32)
