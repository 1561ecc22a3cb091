"""Describe one step's work: which tokens run, at which positions, over which KV pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16

Indices = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence: a piece of a prompt, or one decoded token."""

    tokens: NDArray[np.integer[Any]]
    start: int  # The position of tokens[0]. Every earlier position is already in the cache.
    pages: Indices  # The sequence's page table: position p lives in pages[p // PAGE_TOKENS].
    wants_logits: bool  # For the last token.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    """Chunks laid end to end, one row per token, in the flat arrays that kernels read."""

    tokens: Indices  # [rows]
    positions: Indices  # [rows]
    sequences: Indices  # [rows] Which page table a row uses. A sequence's rows are adjacent.
    page_tables: Indices  # [sequences, most pages], padded with zeros
    sampled: Indices  # The rows whose logits are wanted, ascending

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        lengths = [len(chunk.tokens) for chunk in chunks]
        if not lengths or min(lengths) == 0 or min(chunk.start for chunk in chunks) < 0:
            raise ValueError("A batch needs chunks, each with tokens and a start of 0 or more.")
        page_counts = [-(-chunk.end // PAGE_TOKENS) for chunk in chunks]
        page_tables = np.zeros((len(chunks), max(page_counts)), np.int32)
        for table, chunk, count in zip(page_tables, chunks, page_counts, strict=True):
            if len(chunk.pages) < count:
                raise ValueError(f"{chunk.end} tokens need {count} pages, not {len(chunk.pages)}.")
            table[:count] = chunk.pages[:count]
        last_rows = np.cumsum(lengths, dtype=np.int32) - 1
        return cls(
            tokens=np.concatenate([chunk.tokens for chunk in chunks], dtype=np.int32),
            positions=np.concatenate([np.arange(c.start, c.end) for c in chunks], dtype=np.int32),
            sequences=np.repeat(np.arange(len(chunks), dtype=np.int32), lengths),
            page_tables=page_tables,
            sampled=last_rows[[chunk.wants_logits for chunk in chunks]],
        )

    def only_sampled(self) -> "Batch":
        """The same batch without the rows whose logits nobody wants."""
        rows = self.sampled
        return Batch(
            self.tokens[rows],
            self.positions[rows],
            self.sequences[rows],
            self.page_tables,
            np.arange(len(rows), dtype=np.int32),
        )

    def slots(self) -> Indices:
        """Each row's place in the cache: page * PAGE_TOKENS + offset in the page."""
        index, offset = np.divmod(self.positions, PAGE_TOKENS)
        slots: Indices = self.page_tables[self.sequences, index] * PAGE_TOKENS + offset
        return slots

    def sequence_bounds(self) -> Indices:
        """The row at which each run of one sequence starts, then the number of rows."""
        return np.flatnonzero(np.diff(self.sequences, prepend=-1, append=-1)).astype(np.int32)
