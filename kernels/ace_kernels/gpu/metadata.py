"""Lay a batch out as the integer arrays that the kernels read, in one buffer for one upload."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ace_kernels.batch import PAGE_TOKENS, Batch, Indices
from ace_kernels.gpu import sharing
from ace_kernels.gpu.stream import Stream
from ace_kernels.gpu.tiles import (
    SHORT_ROWS,
    TilesKey,
    cut_tiles,
    most_tiles,
    shared_tiling,
    tiles_key,
)
from ace_kernels.pools import KVPool, Pools
from ace_kernels.shapes import FULL, STATE, WINDOW

TABLES = "tables"  # Page tables, [entries, paged pools]. They stay on the device between steps.
CHANGES = "changes"  # To what stays on the device. They come last, so their size moves no other.
DRAWS = "draws"
LONG_CHUNKS = "long chunks"  # As `_runs` describes them.
LONG_CHUNKS_ON_HOST = "long chunks on the host"  # Only in a step that runs without a graph.
SHARED_TILES, SHARED_TILE_COUNT = "shared tiles", "shared tile count"
SHARED_MEMBERS, SHARED_SPANS = "shared members", "shared spans"  # Each goes with `sampled_only`.
ALIGNMENT = 4  # In int32s. Triton recompiles a kernel for a pointer that is less aligned.

Metadata = Mapping[Hashable, Tensor]


class PageTables(NamedTuple):
    """The host's copy of a step's page tables, as they lie on the device."""

    entries: Indices  # [entries, paged pools]
    starts: Indices  # [chunks] The entry at which each chunk's table starts.


@dataclass(frozen=True, slots=True)
class GraphSize:
    """The largest batch that one CUDA graph can take."""

    rows: int
    chunks: int  # Also the limit on sampled rows.


def paged_components(pools: Pools) -> list[str]:
    return [component for component in (FULL, WINDOW) if component in pools]


def build_metadata(batch: Batch, pools: Pools, tables: PageTables) -> dict[Hashable, Indices]:
    """A batch's index arrays, by name."""
    arrays: dict[Hashable, Indices] = {
        "tokens": batch.tokens,
        "positions": batch.positions,
        "sampled": batch.sampled,
    }
    runs = {False: _runs(batch, tables), True: _runs(batch.only_sampled(), tables)}
    is_long = runs[False][:, 1] - runs[False][:, 0] > SHORT_ROWS
    arrays[LONG_CHUNKS] = runs[False][is_long]
    if pools[FULL].shape.layers:
        arrays |= _shared_prefixes(batch, pools[FULL], tables, runs[False][~is_long])
    index, offset = np.divmod(batch.positions, PAGE_TOKENS)
    pages = tables.entries[tables.starts[batch.sequences] + index]
    for column, component in enumerate(paged_components(pools)):
        arrays[component] = pages[:, column] * PAGE_TOKENS + offset
        for kept in (False, True):
            prefixes = arrays.get((SHARED_SPANS, kept)) if component == FULL else None
            shared = np.zeros_like(batch.tokens) if prefixes is None else prefixes[:, 0]
            for short in (False, True):
                name = tiles_key(pools[component], sampled_only=kept, short=short)
                arrays[name] = cut_tiles(runs[kept], shared, name)
    if STATE in pools:
        spans = np.hstack([runs[False][:, :2], batch.state_slots()])
        arrays["sequences"], arrays["spans"] = batch.sequences, spans
        arrays["short spans"], arrays["long spans"] = spans[~is_long], spans[is_long]
    return arrays


def _runs(batch: Batch, tables: PageTables) -> Indices:
    """For each chunk: first row, end row, position less row, and where its page table starts."""
    bounds = batch.sequence_bounds()
    first = bounds[:-1]
    starts = tables.starts[batch.sequences[first]]
    return np.stack([first, bounds[1:], batch.positions[first] - first, starts], axis=1)


def _shared_prefixes(
    batch: Batch, pool: KVPool, tables: PageTables, short_runs: Indices
) -> dict[Hashable, Indices]:
    """The arrays of `sharing.Sharing`, for all rows and for the sampled ones. They may be empty."""
    # Most steps share little, so one page of each table first rules out all that it can.
    short_runs = short_runs[short_runs[:, 0] + short_runs[:, 2] >= sharing.MIN_NODE_TOKENS]
    pages = tables.entries[short_runs[:, 3] + sharing.MIN_NODE_TOKENS // PAGE_TOKENS - 1, 0]
    _, which, counts = np.unique(pages, return_inverse=True, return_counts=True)
    short_runs = short_runs[counts[which] > 1]
    chunks = [batch.chunks[index] for index in batch.sequences[short_runs[:, 0]].tolist()]
    decodes = [
        sharing.Decode.of(chunk.pages, chunk.start, first, end, table)
        for chunk, (first, end, _, table) in zip(chunks, short_runs.tolist(), strict=True)
    ]
    rows, shape = len(batch.tokens), pool.shape
    sizes = shape.kv_heads, shape.heads // shape.kv_heads, shared_tiling(pool).queries
    members, spans, tiles = sharing.plan_sharing(decodes, rows, *sizes)
    among_sampled = np.full(rows, -1, np.int32)
    among_sampled[batch.sampled] = np.arange(len(batch.sampled))
    return {
        SHARED_TILES: tiles,
        SHARED_TILE_COUNT: np.array([len(tiles)], np.int32),
        (SHARED_MEMBERS, False): members,
        (SHARED_MEMBERS, True): among_sampled[members],
        (SHARED_SPANS, False): spans,
        (SHARED_SPANS, True): spans[batch.sampled],
    }


def capacity(name: Hashable, size: GraphSize) -> int:
    """The length of an array, other than the changes, in the largest batch that fits."""
    if isinstance(name, TilesKey):
        return most_tiles(name, size.chunks if name.sampled_only else size.rows, size.chunks)
    if name in ("long spans", LONG_CHUNKS):
        return min(size.chunks, size.rows // (SHORT_ROWS + 1))
    if name == SHARED_TILES:
        return sharing.MAX_PROGRAMS + size.rows if size.chunks > 1 else 0
    if name in ("num changes", SHARED_TILE_COUNT):
        return 1
    return size.chunks if name in ("sampled", DRAWS, "spans", "short spans") else size.rows


class Layout:
    """Where each array lies in the buffer. What a batch leaves unfilled is padding.

    Padding has no effect: its rows are stored nowhere, and its tiles and spans are empty.
    """

    def __init__(self, arrays: Mapping[Hashable, Indices], lengths: Mapping[Hashable, int]) -> None:
        self._places: dict[Hashable, tuple[slice, tuple[int, ...]]] = {}
        start = 0
        for name, array in arrays.items():
            shape = (lengths[name], *array.shape[1:])
            size = shape[0] * (shape[1] if array.ndim > 1 else 1)
            self._places[name] = slice(start, start + size), shape
            start += size + -size % ALIGNMENT
        self.size = start
        self._padding = np.zeros(self._places[CHANGES][0].start, np.int32)
        for name in self._places.keys() & {FULL, WINDOW, DRAWS, "sequences"}:
            self._padding[self._places[name][0]] = -1

    def fits(self, arrays: Mapping[Hashable, Indices]) -> bool:
        return all(len(arrays[name]) <= shape[0] for name, (_, shape) in self._places.items())

    def views(self, buffer: Tensor) -> dict[Hashable, Tensor]:
        return {name: buffer[place].view(shape) for name, (place, shape) in self._places.items()}

    def upload(self, arrays: Mapping[Hashable, Indices], buffer: Tensor, stream: Stream) -> None:
        host = np.concatenate([self._padding, arrays.get(CHANGES, self._padding[:0]).ravel()])
        for name, array in arrays.items():
            start = self._places[name][0].start
            host[start : start + array.size] = array.ravel()
        stream.upload(host, buffer[: len(host)])


def upload(arrays: Mapping[Hashable, Indices], stream: Stream) -> dict[Hashable, Tensor]:
    """Upload the arrays of a step that runs without a graph. It samples one row at least."""
    lengths = {name: len(array) for name, array in arrays.items()}
    layout = Layout(arrays, lengths | dict.fromkeys(("sampled", DRAWS), max(lengths["sampled"], 1)))
    buffer = torch.empty(layout.size, dtype=torch.int32, device=stream.device)
    layout.upload(arrays, buffer, stream)
    return layout.views(buffer) | {LONG_CHUNKS_ON_HOST: torch.from_numpy(arrays[LONG_CHUNKS])}


def metadata_on(device: str, batch: Batch, pools: Pools) -> dict[Hashable, Tensor]:
    """All that the operations read, with page tables of its own, to run one outside a model."""
    stacked = np.stack([batch.tables(each) for each in paged_components(pools)], axis=-1)
    chunks, width, columns = stacked.shape
    tables = PageTables(stacked.reshape(-1, columns), np.arange(chunks, dtype=np.int32) * width)
    arrays = build_metadata(batch, pools, tables)
    return upload(arrays | {TABLES: stacked.ravel(), CHANGES: tables.starts[:0]}, Stream(device))
