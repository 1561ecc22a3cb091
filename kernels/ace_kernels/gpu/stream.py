"""Every copy between the host and the device in a step, every wait, and graph capture.

All of a step's work goes to one CUDA stream, in order. So one buffer on the device serves every
step: what a step reads has been used before the next step's upload overwrites it.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# Turns a launch into its replay, which reads and writes the tensors that the launch did.
Recorder = Callable[[Callable[[], None]], Callable[[], None]]


class Stream:
    """On the CPU, where Triton's interpreter runs, each call has ended when it returns."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._is_cuda = torch.device(device).type == "cuda"

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Triton launches on the thread's current device, whichever one holds the tensors."""
        return torch.cuda.device(self.device if self._is_cuda else -1)

    def upload(self, values: NDArray[Any], target: Tensor) -> None:
        """Queues a copy of `values`, which the caller may change at once."""
        # Torch does not hand out pinned memory again until the copy out of it has run.
        staged = torch.empty(values.shape, dtype=target.dtype, pin_memory=self._is_cuda)
        staged.numpy()[...] = values
        target.copy_(staged, non_blocking=True)

    def download(self, sources: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Queues copies to new memory. The result waits for them, but not for any later work."""
        copies = [
            torch.empty(source.shape, dtype=source.dtype, pin_memory=self._is_cuda).copy_(
                source, non_blocking=True
            )
            for source in sources
        ]
        wait = self.mark()

        def arrived() -> list[NDArray[Any]]:
            wait()
            return [copy.numpy() for copy in copies]

        return arrived

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits, without the GIL, for the work queued so far."""
        if not self._is_cuda:
            return lambda: None
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))

        def wait() -> None:
            event.synchronize()

        return wait

    def recorder(self) -> Recorder:
        """For a new family of graphs. The interpreter has nothing to record, and launches again."""
        return _GraphCapture() if self._is_cuda else lambda launch: launch


class _GraphCapture:
    """Turns launches into replays of CUDA graphs, which share their memory."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        stream.wait_stream(torch.cuda.current_stream())
        # Unlike torch.cuda.graph, this restores the thread's stream after a recording that fails.
        with torch.cuda.stream(stream), _gc_disabled():
            launch()  # Triton compiles, and cuBLAS sets up its stream. Neither can be recorded.
            # Entering waits for the device. Other threads may go on copying slots.
            with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
                launch()
        return graph.replay


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause garbage collection: freeing an older graph or kernel would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
