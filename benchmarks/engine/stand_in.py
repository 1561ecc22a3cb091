"""A stand-in for a GPU that takes a fixed time for each step, and samples tokens at random.

The engine runs all of its GPU code for the host: metadata, resident arrays and the copies of its
buffers. Only the kernels, and the calls of the CUDA driver that would launch them, are left out.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ace_kernels import FULL
from ace_kernels.gpu.backend import TritonBackend
from ace_kernels.gpu.stream import Recorder, Stream
from workers.engine.gpu_check.shapes import REAL
from workers.engine.models import Model
from workers.engine.models.random_tensors import RandomTensors
from workers.engine.models.self_check import miniature

STEP_SECONDS = 0.010
FIRST_WORD = 300  # Earlier tokens are special, or single bytes.


def random_words(count: int, vocab_size: int, seed: int = 0) -> NDArray[np.int32]:
    """As in real text, the nth commonest token has about 1/n of the commonest one's share."""
    ranks = (vocab_size - FIRST_WORD) ** np.random.default_rng(seed).random(count)
    return (FIRST_WORD - 1 + ranks).astype(np.int32)


class StandInStream(Stream):
    """A step starts once the last has ended and the host has queued all of it."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__("meta")
        self.gaps: list[tuple[float, float]] = []  # When each step began, and the idle time before.
        self._words = random_words(1 << 20, vocab_size)
        self._random = np.random.default_rng(0)
        self._busy_until = 0.0

    def recorder(self) -> Recorder:
        def record(launch: Callable[[], None]) -> Callable[[], None]:
            launch()
            return lambda: None

        return record

    def download(self, sources: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        first = self._random.integers(len(self._words) // 2)
        tokens = torch.from_numpy(self._words[first : first + len(sources[0])])
        return super().download([tokens, *(torch.zeros(each.shape) for each in sources[1:])])

    def mark(self) -> Callable[[], None]:
        began = max(time.monotonic(), self._busy_until)
        self.gaps.append((began, began - self._busy_until))
        end = self._busy_until = began + STEP_SECONDS
        return lambda: time.sleep(max(0, end - time.monotonic()))


def stand_in_model(vocab_size: int) -> tuple[Model, StandInStream]:
    """It has the heads of Llama 8B. From here on, this process launches no Triton kernel."""
    triton.JITFunction.run = lambda *_, **__: None
    torch.set_num_threads(1)
    backend = TritonBackend(torch.bfloat16, "meta", graphs=True)
    backend.stream = stream = StandInStream(vocab_size)
    config = replace(miniature(REAL["Llama 8B"]).with_layers((FULL,)), vocab_size=vocab_size)
    return Model(config, RandomTensors(), backend), stream
