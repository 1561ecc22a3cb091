"""Capture steps of a few sizes as CUDA graphs, and find the smallest that holds a batch."""

from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor

from ace_kernels.batch import Indices
from ace_kernels.gpu.metadata import CHANGES, GraphSize, Layout, Metadata, capacity
from ace_kernels.gpu.stream import Recorder, Stream

# Sizes for decodes and short prefills. In a larger step, launch overhead no longer matters.
GRAPH_SIZES = (
    *(GraphSize(rows, rows) for rows in (1, 2, 4, 8, 16)),
    *(GraphSize(rows, chunks) for rows in (32, 64, 128, 256) for chunks in (8, rows)),
)
MAX_CHANGES = 1 << 20  # To resident memory, in a step that replays a graph.

# A step's output, and the name of the metadata array whose length is its number of rows.
Result = tuple[Tensor, str]
Launch = Callable[[Metadata], Result]


class Graph:
    """One shape of step. Sampling is recorded apart, since it may have to wait for masks."""

    def __init__(self, metadata: Metadata, launch: Launch, record: Recorder | None = None) -> None:
        """With no `record`, `forward` launches kernel by kernel."""
        results: list[Result] = []

        def forward() -> None:
            results[:] = [launch(metadata)]

        self.metadata = metadata
        self.results = results  # One, from the last launch. A replay writes to the same tensor.
        self.forward = record(forward) if record else forward
        self.sample: Callable[[], None] | None = None

    @property
    def result(self) -> Result:
        """Valid until the next forward pass of any graph, since they share their memory."""
        return self.results[0]


class Graphs:
    def __init__(self, launch: Launch, example: Mapping[Hashable, Indices], stream: Stream) -> None:
        self._layouts = [
            Layout(
                example, {name: capacity(name, size) for name in example} | {CHANGES: MAX_CHANGES}
            )
            for size in GRAPH_SIZES
        ]
        size = max(layout.size for layout in self._layouts)
        self._stream, self._record = stream, stream.recorder()
        self._buffer = torch.empty(size, dtype=torch.int32, device=stream.device)
        self._graphs = {
            layout: Graph(layout.views(self._buffer), launch, self._record)
            for layout in self._padded()
        }

    def record_sampling(self, sampling: Callable[[Graph], Callable[[], None]]) -> None:
        """`sampling` gives the launch that samples from a graph's result."""
        for layout in self._padded():
            graph = self._graphs[layout]
            graph.sample = self._record(sampling(graph))

    def load(self, arrays: Mapping[Hashable, Indices]) -> Graph | None:
        """Uploads the arrays for the smallest graph that fits, if any does."""
        for layout in self._layouts:
            if layout.fits(arrays):
                layout.upload(arrays, self._buffer, self._stream)
                return self._graphs[layout]
        return None

    def _padded(self) -> Iterator[Layout]:
        """Fills the buffer with each layout's padding in turn, so that a launch changes nothing."""
        for layout in reversed(self._layouts):  # Smaller graphs reuse the largest one's memory.
            layout.upload({}, self._buffer, self._stream)
            yield layout
