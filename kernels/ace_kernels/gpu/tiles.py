"""Cut a step's attention into tiles of queries, and long contexts into splits of their tokens."""

from typing import NamedTuple

import numpy as np
from triton import cdiv, next_power_of_2

from ace_kernels.batch import Indices, places_in_runs
from ace_kernels.pools import KVPool

SHORT_ROWS = 8  # A chunk this short is a decode, perhaps with drafts. It takes small tiles.
NO_WINDOW = 1 << 30
TARGET_PROGRAMS = 512  # About four for each multiprocessor of a large GPU.
MIN_SPLIT_TOKENS = 256
MAX_SPLITS = 64
FIELDS_OF_A_SPLIT = 6
# Triton divides its pipeline's stages between loading a block's page numbers and loading the block.
_TWO_BLOCKS_IN_FLIGHT = 5


class Tiling(NamedTuple):
    """How attention cuts up its work, so that it fits registers and shared memory."""

    queries: int
    tokens: int
    warps: int
    registers: int | None = None  # The most for a thread. Left to choose, ptxas often spills.
    stages: int = 3  # Of Triton's pipeline.


class TilesKey(NamedTuple):
    """The name of an array of attention tiles."""

    sampled_only: bool
    short: bool
    q_per_kv: int
    queries: int
    window: int
    most_splits: int  # Of one tile.
    programs: int  # For each KV head. Splitting adds no more than this many.

    @property
    def most_partials(self) -> int:
        """A bound on the splits of the tiles that have several. Those tiles come first."""
        return 2 * self.programs if self.most_splits > 1 else 0


def tiling(pool: KVPool, *, short: bool) -> Tiling:
    head_bytes = max(16, next_power_of_2(pool.shape.head_dim)) * max(pool.storage.element_size(), 2)
    tokens = min(max((16 << 10) // head_bytes, 16), 64)
    if short:  # tl.dot takes no fewer than 16 queries.
        registers = 168 if head_bytes <= 128 else 255
        return Tiling(16, tokens, 4 if head_bytes <= 256 else 8, registers, _TWO_BLOCKS_IN_FLIGHT)
    return Tiling(128, tokens, 8) if head_bytes <= 256 else Tiling(32, tokens, 8, 255)


def without_fp8_conversions(cut: Tiling) -> Tiling:
    """A tall tiling for FP8 pages that are widened with shifts, which takes more registers."""
    return cut._replace(tokens=max(cut.tokens // 2, 16), warps=8)


def shared_tiling(pool: KVPool) -> Tiling:
    """Half as tall as a prefill's, since only a few streams may share a prefix."""
    long = tiling(pool, short=False)
    return long._replace(queries=64, warps=4, registers=255) if long.queries > 64 else long


def tiles_key(pool: KVPool, *, sampled_only: bool, short: bool) -> TilesKey:
    shape, window = pool.shape, pool.shape.window or NO_WINDOW
    return TilesKey(
        sampled_only,
        short,
        q_per_kv=shape.heads // shape.kv_heads,
        queries=tiling(pool, short=short).queries,
        window=window,
        most_splits=min(cdiv(min(pool.slots, window), MIN_SPLIT_TOKENS), MAX_SPLITS),
        programs=cdiv(TARGET_PROGRAMS, shape.kv_heads),
    )


def cut_tiles(runs: Indices, shared_tokens: Indices, name: TilesKey) -> Indices:
    """[programs, FIELDS_OF_A_SPLIT], for the chunks of `runs` that are as short as `name` says.

    The fields are a tile's first query, the end of its chunk's queries, position less row, where
    the page table starts, which split of the tile this is, and how many it has. `shared_tokens`
    gives each row's prefix that another kernel reads.
    """
    runs = runs[(runs[:, 1] - runs[:, 0] <= SHORT_ROWS) == name.short]
    if not len(runs):
        return np.empty((0, FIELDS_OF_A_SPLIT), np.int32)
    runs[:, :2] *= name.q_per_kv
    counts = -((runs[:, 0] - runs[:, 1]) // name.queries)
    tiles = runs.repeat(counts, axis=0)
    tiles[:, 0] += places_in_runs(counts) * name.queries

    last_rows = (np.minimum(tiles[:, 0] + name.queries, tiles[:, 1]) - 1) // name.q_per_kv
    tokens = np.minimum(last_rows + tiles[:, 2] + 1, name.window) - shared_tokens[last_rows]
    # No program reads more than its share of all tokens, so one long context holds up no step.
    split_tokens = max(cdiv(int(tokens.sum()), name.programs), MIN_SPLIT_TOKENS)
    longest_first = np.argsort(-tokens, kind="stable")
    splits = np.minimum(-(-tokens[longest_first] // split_tokens), name.most_splits)
    fields = (
        tiles[longest_first].repeat(splits, axis=0),
        places_in_runs(splits),
        splits.repeat(splits),
    )
    return np.column_stack(fields).astype(np.int32)


def most_tiles(name: TilesKey, rows: int, chunks: int) -> int:
    """A bound on the length of what `cut_tiles` gives."""
    chunks = min(chunks, rows if name.short else rows // (SHORT_ROWS + 1))
    tiles = chunks + rows * name.q_per_kv // name.queries if chunks else 0
    tiles = min(tiles, rows * cdiv(name.q_per_kv, name.queries))
    return int(min(tiles + name.programs, tiles * name.most_splits))
