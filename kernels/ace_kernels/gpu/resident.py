"""Arrays that stay on the device from step to step, so that only their changes are sent.

They are page tables, sampling rules, and the tokens that penalties count. Nothing is freed one by
one: when the memory is used up, all is forgotten, and the next step sends what it needs again.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ace_kernels.batch import Batch, Chunk, Indices
from ace_kernels.gpu.metadata import PageTables, paged_components
from ace_kernels.pools import Pools
from ace_kernels.shapes import WINDOW

WORDS = 1 << 23  # For 256 sequences of 131,072 tokens in both paged pools, and room to grow.
MAX_ARRAYS = 1 << 14  # Bounds what the host remembers of sequences that have ended.
_SPARE_WORDS = 64
_NO_CHANGES = np.empty(0, np.int32)


class OutOfRoomError(Exception):
    pass


@dataclass(slots=True)
class _Segment:
    start: int  # Even, since a page table's entry has up to two words.
    capacity: int
    length: int = 0


class ResidentArrays:
    def __init__(self, device: str, words: int = WORDS) -> None:
        self.memory = torch.empty(words, dtype=torch.int32, device=device)
        self._copy = np.zeros(words, np.int32)  # What `memory` holds once the changes are made.
        self.clear()

    def clear(self) -> None:
        self._segments: dict[Hashable, _Segment] = {}
        # By owner: the tables last sent, and the entry at which they start.
        self._tables: dict[int, tuple[Indices, Indices | None, int]] = {}
        self._changed: list[Indices] = []
        self._used = 0

    def find(self, key: Hashable) -> int | None:
        segment = self._segments.get(key)
        return segment.start if segment else None

    def put(self, key: Hashable, values: Indices) -> int:
        """Makes `values` the array of that key, and returns where in `memory` it starts."""
        segment = self._segments.get(key)
        if segment is None or segment.capacity < len(values):
            segment = self._segments[key] = self._allocate(len(values))
        start, common = segment.start, min(segment.length, len(values))
        held = self._copy[start : start + len(values)]
        changed = np.concatenate(
            [(held[:common] != values[:common]).nonzero()[0], np.arange(common, len(values))],
            dtype=np.int32,
        )
        held[changed] = values[changed]
        self._changed.append(changed + start)
        segment.length = len(values)
        return start

    def put_tables(self, batch: Batch, pools: Pools) -> PageTables:
        components, starts = paged_components(pools), []
        for index, chunk in enumerate(batch.chunks):
            known = None if chunk.owner is None else self._tables.get(chunk.owner)
            if known and known[0] is chunk.pages and known[1] is chunk.window_pages:
                starts.append(known[2])
                continue
            key = ("chunk", index) if chunk.owner is None else ("table", chunk.owner)
            starts.append(self.put(key, _entries(chunk, components, pools)) // len(components))
            if chunk.owner is not None:
                self._tables[chunk.owner] = chunk.pages, chunk.window_pages, starts[-1]
        return PageTables(self._copy.reshape(-1, len(components)), np.array(starts, np.int32))

    def take_changes(self) -> Indices:
        """[changes, 2]: an index into `memory`, and its new value."""
        changed, self._changed = np.concatenate([_NO_CHANGES, *self._changed]), []
        return np.stack([changed, self._copy[changed]], axis=1)

    def _allocate(self, length: int) -> _Segment:
        segment = _Segment(self._used, (length + length // 2 + _SPARE_WORDS) // 2 * 2)
        self._used += segment.capacity
        if self._used > len(self._copy) or len(self._segments) >= MAX_ARRAYS:
            raise OutOfRoomError
        return segment


def _entries(chunk: Chunk, components: Sequence[str], pools: Pools) -> Indices:
    """A chunk's tables, interleaved. Kernels index memory with them unchecked."""
    entries = np.zeros((len(chunk.pages), len(components)), np.int32)
    for column, component in enumerate(components):
        table = chunk.table(component)[: len(entries)]
        lowest = -1 if component == WINDOW else 0  # -1: the page has left the window.
        if table.min() < lowest or table.max() >= pools[component].pages:
            raise ValueError(f"Page numbers must lie between 0 and {pools[component].pages - 1}.")
        entries[: len(table), column] = np.maximum(table, 0)
    return entries.ravel()
