"""Describe one step's work: which tokens run, at which positions, over which pages and states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ace_kernels.shapes import FULL, WINDOW

PAGE_TOKENS = 16
ZERO_STATE = -1  # In place of the slot to read, for a sequence's first chunk.

Indices = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence: a piece of a prompt, or one decoded token."""

    tokens: NDArray[np.integer[Any]]
    start: int  # The position of tokens[0]. Every earlier position is already in the cache.
    pages: Indices  # The sequence's page table: position p lives in pages[p // PAGE_TOKENS].
    logits: int = 0  # How many of the last tokens need logits.
    window_pages: Indices | None = None  # Pages wholly before the window of `start` are not read.
    state: tuple[int, int] | None = None  # The slot read, unless `start` is 0; the slot written.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid end to end, one row per token, in the flat arrays that kernels read."""

    tokens: Indices  # [rows]
    positions: Indices  # [rows]
    sequences: Indices  # [rows] Which chunk a row is from. A chunk's rows are adjacent.
    page_tables: Indices  # [chunks, most pages], padded with zeros
    sampled: Indices  # The rows whose logits are wanted, ascending
    window_tables: Indices | None = None  # Shaped as page_tables
    states: Indices | None = None  # [chunks, 2] The slot read or ZERO_STATE, and the slot written

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        lengths = [len(chunk.tokens) for chunk in chunks]
        if not lengths or min(lengths) == 0 or min(chunk.start for chunk in chunks) < 0:
            raise ValueError("A batch needs chunks, each with tokens and a start of 0 or more.")
        sampled: list[int] = []
        end = 0
        for chunk, length in zip(chunks, lengths, strict=True):
            if not 0 <= chunk.logits <= length:
                raise ValueError(f"{length} tokens cannot give logits for {chunk.logits}.")
            end += length
            sampled += range(end - chunk.logits, end)
        windows = [chunk.window_pages for chunk in chunks if chunk.window_pages is not None]
        states = [
            (chunk.state[0] if chunk.start else ZERO_STATE, chunk.state[1])
            for chunk in chunks
            if chunk.state is not None
        ]
        if {len(windows), len(states)} - {0, len(chunks)}:
            raise ValueError("Window pages and state slots go with every chunk, or with none.")
        return cls(
            tokens=np.concatenate([chunk.tokens for chunk in chunks], dtype=np.int32),
            positions=np.concatenate([np.arange(c.start, c.end) for c in chunks], dtype=np.int32),
            sequences=np.repeat(np.arange(len(chunks), dtype=np.int32), lengths),
            page_tables=_stack(chunks, [chunk.pages for chunk in chunks]),
            sampled=np.array(sampled, np.int32),
            window_tables=_stack(chunks, windows) if windows else None,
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
        tables = self.window_tables if component == WINDOW else self.page_tables
        if tables is None:
            raise ValueError("This model has a sliding window, so its chunks need window pages.")
        return tables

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


def _stack(chunks: Sequence[Chunk], tables: Sequence[Indices]) -> Indices:
    counts = [-(-chunk.end // PAGE_TOKENS) for chunk in chunks]
    stacked = np.zeros((len(chunks), max(counts)), np.int32)
    for row, chunk, table, count in zip(stacked, chunks, tables, counts, strict=True):
        if len(table) < count:
            raise ValueError(f"{chunk.end} tokens need {count} pages, not {len(table)}.")
        row[:count] = table[:count]
    return stacked
