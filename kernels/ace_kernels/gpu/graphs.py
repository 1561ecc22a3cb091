"""Capture steps of a few sizes as CUDA graphs, and replay the smallest that holds a batch."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ace_kernels.batch import Indices
from ace_kernels.gpu.metadata import TABLES, GraphSize, Layout, capacity

# Sizes for decodes and short prefills. In a larger step, launch overhead no longer matters.
GRAPH_SIZES = (
    *(GraphSize(rows, rows) for rows in (1, 2, 4, 8, 16)),
    *(GraphSize(rows, chunks) for rows in (32, 64, 128, 256) for chunks in (8, rows)),
)
TABLE_ENTRIES = 1 << 22  # For 256 chunks of 131,072 tokens, in both paged pools.

# A step's output, and the name of the metadata array whose length is its number of rows.
Result = tuple[Tensor, str]
Launch = Callable[[Mapping[Hashable, Tensor]], Result]


class Graphs:
    def __init__(self, launch: Launch, example: Mapping[Hashable, Indices], device: str) -> None:
        self._layouts = [
            Layout(
                example, {name: capacity(name, graph) for name in example} | {TABLES: TABLE_ENTRIES}
            )
            for graph in GRAPH_SIZES
        ]
        size = max(layout.size for layout in self._layouts)
        self._buffer = torch.empty(size, dtype=torch.int32, device=device)
        record = _GraphCapture() if self._buffer.is_cuda else None
        self._replays: dict[Layout, Callable[[], Result]] = {}
        for layout in reversed(self._layouts):  # Smaller graphs reuse the largest one's memory.
            layout.upload({}, self._buffer)  # All padding, so the pools stay as they are.
            step = partial(launch, layout.views(self._buffer))
            # Triton's interpreter has nothing to record, but runs the same padded step.
            self._replays[layout] = record(step) if record else step

    def replay(self, arrays: Mapping[Hashable, Indices]) -> Result | None:
        """Run the smallest graph that fits, if any does. The next replay overwrites its result."""
        for layout in self._layouts:
            if layout.fits(arrays):
                layout.upload(arrays, self._buffer)
                return self._replays[layout]()
        return None


class _GraphCapture:
    """Turns steps into replays of CUDA graphs, which share their memory."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, step: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Unlike torch.cuda.graph, this restores the thread's stream after a recording that fails.
        with torch.cuda.stream(self._stream), _gc_disabled():
            step()  # Triton compiles, and cuBLAS sets up its stream. Neither can be recorded.
            # Entering waits for the device. Other threads may go on copying slots.
            with torch.cuda.graph(
                graph, self._memory, self._stream, capture_error_mode="thread_local"
            ):
                result = step()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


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
