"""Describe one step's work: which tokens run, at which positions, over which pages and states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ace_kernels.shapes import FULL, WINDOW

PAGE_TOKENS = 16
ZERO_STATE = -1  # In place of the slot to read, for a sequence's first chunk.

Indices = NDArray[np.int32]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence: a piece of a prompt, or one decoded token."""

    tokens: Indices
    start: int  # The position of tokens[0]. Every earlier position is already in the cache.
    pages: Indices  # The sequence's page table: position p lives in pages[p // PAGE_TOKENS].
    logits: int = 0  # How many of the last tokens need logits.
    window_pages: Indices | None = None  # Pages wholly before the window of `start` are not read.
    state: tuple[int, int] | None = None  # The slot read, unless `start` is 0; the slot written.
    # Names the sequence, so that a device can keep its tables. They must then never be edited:
    # the same array means the same pages.
    owner: int | None = None
    groups: Mapping[str, Indices] | None = None  # By compressed component: each group's slot.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def table(self, component: str) -> Indices:
        table = self.window_pages if component == WINDOW else self.pages
        if table is None:
            raise ValueError("This model has a sliding window, so its chunks need window pages.")
        return table


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid end to end, one row per token, in the flat arrays that kernels read."""

    tokens: Indices  # [rows]
    positions: Indices  # [rows]
    sequences: Indices  # [rows] Which chunk a row is from. A chunk's rows are adjacent.
    sampled: Indices  # The rows whose logits are wanted, ascending
    chunks: Sequence[Chunk]
    states: Indices | None = None  # [chunks, 2] The slot read or ZERO_STATE, and the slot written
    _tables: dict[str, Indices] = field(default_factory=dict)

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        if not chunks:
            raise ValueError("A batch needs chunks.")
        lengths: list[int] = []
        shifts: list[int] = []  # Position less row
        sampled: list[int] = []
        rows = windows = 0
        for chunk in chunks:
            length, pages = len(chunk.tokens), len(chunk.pages)
            if not length or chunk.start < 0:
                raise ValueError("A batch needs chunks with tokens, and starts of 0 or more.")
            if not 0 <= chunk.logits <= length:
                raise ValueError(f"{length} tokens cannot give logits for {chunk.logits}.")
            if chunk.window_pages is not None:
                windows, pages = windows + 1, min(pages, len(chunk.window_pages))
            if chunk.start + length > pages * PAGE_TOKENS:
                raise ValueError(f"{chunk.end} tokens need {_pages(chunk)} pages, not {pages}.")
            lengths.append(length)
            shifts.append(chunk.start - rows)
            rows += length
            sampled += range(rows - chunk.logits, rows)
        states = [
            (chunk.state[0] if chunk.start else ZERO_STATE, chunk.state[1])
            for chunk in chunks
            if chunk.state is not None
        ]
        if {windows, len(states)} - {0, len(chunks)}:
            raise ValueError("Window pages and state slots go with every chunk, or with none.")
        sequences = np.arange(len(chunks), dtype=np.int32).repeat(lengths)
        return cls(
            tokens=np.concatenate([chunk.tokens for chunk in chunks], dtype=np.int32),
            positions=np.arange(rows, dtype=np.int32) + np.array(shifts, np.int32)[sequences],
            sequences=sequences,
            sampled=np.array(sampled, np.int32),
            chunks=chunks,
            states=np.array(states, np.int32) if states else None,
        )

    def only_sampled(self) -> "Batch":
        """The same batch without the rows whose logits nobody wants."""
        rows = self.sampled
        return replace(
            self,
            tokens=self.tokens[rows],
            positions=self.positions[rows],
            sequences=self.sequences[rows],
            sampled=np.arange(len(rows), dtype=np.int32),
        )

    def tables(self, component: str) -> Indices:
        """[chunks, most pages], padded with zeros. A GPU keeps its own tables instead."""
        if component not in self._tables:
            self._tables[component] = _stack(self.chunks, component)
        return self._tables[component]

    def state_slots(self) -> Indices:
        if self.states is None:
            raise ValueError("This model has a recurrent state, so its chunks need state slots.")
        return self.states

    def slots(self, component: str = FULL) -> Indices:
        """Each row's place in a paged pool: page * PAGE_TOKENS + offset in the page."""
        index, offset = np.divmod(self.positions, PAGE_TOKENS)
        slots: Indices = self.tables(component)[self.sequences, index] * PAGE_TOKENS + offset
        return slots

    def sequence_bounds(self) -> Indices:
        """The row at which each run of one sequence starts, then the number of rows."""
        return np.flatnonzero(np.diff(self.sequences, prepend=-1, append=-1)).astype(np.int32)


def places_in_runs(lengths: Indices) -> Indices:
    """For runs of 2 and 3, it is 0, 1, 0, 1, 2."""
    places: Indices = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return places


def _pages(chunk: Chunk) -> int:
    return -(-chunk.end // PAGE_TOKENS)


def _stack(chunks: Sequence[Chunk], component: str) -> Indices:
    counts = [*map(_pages, chunks)]
    stacked = np.zeros((len(chunks), max(counts)), np.int32)
    for row, chunk, count in zip(stacked, chunks, counts, strict=True):
        row[:count] = chunk.table(component)[:count]
    return stacked
