"""A model on a GPU. A step is one upload, two graphs or a series of launches, and one download."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from ace_kernels.batch import Batch, Chunk, Indices
from ace_kernels.gpu import inputs
from ace_kernels.gpu.draws import (
    LOGPROB_FIELDS,
    MAX_ROWS,
    ROW_FIELDS,
    describe_rows,
    launch_sampling,
    read_logprobs,
    top_counts,
)
from ace_kernels.gpu.graphs import GRAPH_SIZES, Graph, Graphs, Launch, Result
from ace_kernels.gpu.metadata import CHANGES, DRAWS, TABLES, Metadata, build_metadata, upload
from ace_kernels.gpu.resident import OutOfRoomError, ResidentArrays
from ace_kernels.gpu.stream import Stream
from ace_kernels.pools import Pools
from ace_kernels.sampling import Draw, Masks, Samples
from ace_kernels.steps import Steps


class TritonModel:
    def __init__(
        self, launch: Callable[[Pools, Metadata], Result], stream: Stream, *, graphs: bool
    ) -> None:
        self._launch = launch
        self._stream = stream
        self._wants_graphs = graphs
        self._passes: _ForwardPasses | None = None

    def __call__(self, batch: Batch, pools: Pools) -> Tensor:
        with self._stream.current():
            output, counted = self._over(pools).run(batch, None, 0).result
            rows = len(batch.sampled if counted == "sampled" else batch.tokens)
            return output[:rows].to(torch.float32, copy=True)

    def steps(
        self, pools: Pools, vocab_size: int, batch_of: Callable[[Sequence[Chunk]], Batch]
    ) -> Steps:
        return DeviceSteps(self._over(pools), self._stream, vocab_size, batch_of)

    def _over(self, pools: Pools) -> "_ForwardPasses":
        if self._passes is None or self._passes.pools != pools:  # Graphs hold pool addresses.
            self._passes = _ForwardPasses(
                partial(self._launch, pools), pools, self._stream, graphs=self._wants_graphs
            )
        return self._passes


class _ForwardPasses:
    """A model's forward passes over one set of pools, and the memory that they leave in place."""

    def __init__(
        self, launch: Callable[[Metadata], Result], pools: Pools, stream: Stream, *, graphs: bool
    ) -> None:
        self.pools = dict(pools)
        self.resident = ResidentArrays(stream.device)
        self.graphs: Graphs | None = None
        # What the last step sampled, as `report_tokens` lays it out.
        self.results = torch.zeros(
            MAX_ROWS * (1 + LOGPROB_FIELDS), dtype=torch.int32, device=stream.device
        )
        self._model = launch
        self._stream = stream
        self._wants_graphs = graphs

    def run(self, batch: Batch, draws: Sequence[Draw] | None, vocab_size: int) -> Graph:
        """Queues a forward pass. A step too large for a graph gets one that is not recorded."""
        try:
            arrays = self._arrays(batch, draws, vocab_size)
            launch = partial(_launch, self._model, self.resident.memory, self.results)
            if self._wants_graphs and self.graphs is None:
                self.graphs = Graphs(launch, arrays, self._stream)
            graph = self.graphs.load(arrays) if self.graphs else None
            graph = graph or Graph(upload(arrays, self._stream), launch)
            graph.forward()
        except BaseException:
            self.resident.clear()  # Its changes may not have reached the device.
            raise
        return graph

    def _arrays(
        self, batch: Batch, draws: Sequence[Draw] | None, vocab_size: int
    ) -> dict[Hashable, Indices]:
        is_empty = False
        while True:
            try:
                tables = self.resident.put_tables(batch, self.pools)
                rows = np.empty((0, ROW_FIELDS), np.int32)
                if draws is not None:
                    rows = describe_rows(draws, batch.sampled, self.resident, vocab_size)
                break
            except OutOfRoomError:
                if is_empty:  # One step needs more than there is.
                    self._stream.mark()()  # No queued step may outlive its graph.
                    self.resident = ResidentArrays(
                        self._stream.device, 2 * len(self.resident.memory)
                    )
                    self.graphs = None
                self.resident.clear()
                is_empty = True
        changes = self.resident.take_changes()
        return build_metadata(batch, self.pools, tables) | {
            DRAWS: rows,
            "num changes": np.array([len(changes)], np.int32),
            CHANGES: changes,
        }


def _launch(model: Launch, resident: Tensor, results: Tensor, metadata: Metadata) -> Result:
    tokens = metadata["tokens"]
    inputs.update_inputs[inputs.PROGRAMS,](
        *(resident, metadata[CHANGES], metadata["num changes"]),
        *(tokens, len(tokens), results, inputs.BLOCK),
    )
    return model({**metadata, TABLES: resident})


class DeviceSteps:
    """`Steps` that the host only queues. It waits for nothing but each step's results."""

    queued = True
    _graph: Graph  # Of the step between its `forward` and its `sample`.

    def __init__(
        self,
        passes: _ForwardPasses,
        stream: Stream,
        vocab_size: int,
        batch_of: Callable[[Sequence[Chunk]], Batch],
    ) -> None:
        self._passes = passes
        self._stream = stream
        self._vocab_size = vocab_size
        self._batch_of = batch_of
        self._masks = self._new_masks(max(size.chunks for size in GRAPH_SIZES))
        self._recorded: Graphs | None = None
        self._rows = 0  # Of logits, in the latest step.
        self._top_counts: dict[int, int] = {}
        with stream.current():
            self._record_sampling()

    def forward(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> None:
        batch = self._batch_of(chunks)
        if not -self._rows <= batch.tokens.min() <= batch.tokens.max() < self._vocab_size:
            raise ValueError(f"Token ids must lie between 0 and {self._vocab_size - 1}.")
        with self._stream.current():
            self._record_sampling()
            self._graph = self._passes.run(batch, draws, self._vocab_size)
        self._rows, self._top_counts = len(batch.sampled), top_counts(draws, self._vocab_size)

    def sample(self, masks: Masks | None, keep: Sequence[int]) -> Callable[[], Samples]:
        graph, rows, counts = self._graph, self._rows, self._top_counts
        del self._graph
        padded = len(graph.metadata[DRAWS])
        with self._stream.current():
            on_device = self._masks
            if masks is not None:
                if len(masks) > len(on_device):  # Only in a step too large for a graph.
                    on_device = self._new_masks(len(masks))
                self._stream.upload(masks, on_device[: len(masks)])
            (graph.sample or self._sampling(graph, on_device))()
            words = self._passes.results[: padded + rows * LOGPROB_FIELDS if counts else rows]
            kept = [graph.result[0][row].float() for row in keep]
            arrived = self._stream.download([words, *kept])

        def samples() -> Samples:
            results, *logits = arrived()
            tokens, fields = results[:rows].tolist(), results[padded:].reshape(-1, LOGPROB_FIELDS)
            logprobs = {
                row: read_logprobs(fields[row], count)
                for row, count in counts.items()
                if tokens[row] >= 0
            }
            return Samples(tokens, logprobs, dict(zip(keep, logits, strict=True)))

        return samples

    def drain(self) -> None:
        self._stream.mark()()

    def _record_sampling(self) -> None:
        if (graphs := self._passes.graphs) and graphs is not self._recorded:
            graphs.record_sampling(partial(self._sampling, masks=self._masks))
            self._recorded = graphs

    def _sampling(self, graph: Graph, masks: Tensor) -> Callable[[], None]:
        results, metadata = graph.results, graph.metadata
        memory = self._passes.resident.memory, masks, self._passes.results
        return lambda: launch_sampling(results[0][0], metadata[DRAWS], metadata["tokens"], *memory)

    def _new_masks(self, rows: int) -> Tensor:
        words = cdiv(self._vocab_size, 32)
        return torch.zeros(rows, words, dtype=torch.int32, device=self._stream.device)
