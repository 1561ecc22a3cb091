"""Find the prefixes that a step's decodes share, and cut their attention into tiles.

Sequences share a node of the cache's tree where their page tables agree. Their queries attend to
the node together, in a few parts. Each query then merges its parts with its own tokens' attention.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from ace_kernels.batch import PAGE_TOKENS, Indices

BLOCK_TOKENS = 128  # Nodes and parts are whole blocks, so their kernel needs no masks.
MIN_NODE_TOKENS = 256
MIN_SAVED_TOKENS = 2048  # A node that saves fewer reads does not repay its merge.
MIN_PART_TOKENS = 512
MAX_DEPTH = 8  # The most nodes for one sequence. What it shares below them, it reads alone.
MAX_PARTS = 24  # Of a sequence's nodes, before each is rounded up. A query merges them in turn.
MAX_PROGRAMS = 64  # For each KV head.
TILE_FIELDS, SPAN_FIELDS = 6, 3

_BLOCK_PAGES = BLOCK_TOKENS // PAGE_TOKENS
_BLOCK_BYTES = _BLOCK_PAGES * 4  # Of a page table.


class Decode(NamedTuple):
    """A chunk of a few rows. Sorting decodes brings those with a common prefix together."""

    prefix: bytes  # Its page table, as far as whole blocks that all of its rows see.
    first_row: int
    end_row: int
    table: int  # Where its page table starts on the device.

    @classmethod
    def of(
        cls, pages: Indices, position: int, first_row: int, end_row: int, table: int
    ) -> "Decode":
        seen = pages[: position // BLOCK_TOKENS * _BLOCK_PAGES].astype(np.int32, copy=False)
        return cls(seen.tobytes(), first_row, end_row, table)


class Sharing(NamedTuple):
    members: Indices  # Rows, in an order that makes those of each node adjacent.
    # [rows, SPAN_FIELDS]: how many tokens a row shares, in how many parts, and the slot in which
    # the first part's result goes.
    spans: Indices
    # [tiles, TILE_FIELDS]: the first query and the end of the node's, counted through `members`;
    # the first token and the end; the page table; and which of each query's parts this is.
    tiles: Indices


class _Node(NamedTuple):
    first: int  # The sorted decodes that share it, from `first` to before `end`.
    end: int
    start: int  # Its tokens, from `start` to before `stop`.
    stop: int


def programs(kv_heads: int) -> int:
    """For each KV head. Together they make about two for each multiprocessor of a large GPU."""
    return min(-(-256 // kv_heads), MAX_PROGRAMS)


def most_slots(members: int, kv_heads: int, q_per_kv: int, tile_queries: int) -> int:
    """A bound on the parts of all rows, which a graph must know before it sees a batch."""
    return programs(kv_heads) * -(-tile_queries // q_per_kv) + members * MAX_DEPTH


def plan_sharing(
    decodes: Sequence[Decode], rows: int, kv_heads: int, q_per_kv: int, tile_queries: int
) -> Sharing:
    """It has no tiles if no node is worth sharing."""
    spans = np.zeros((rows, SPAN_FIELDS), np.int32)
    decodes = sorted(decodes)
    nodes = list(_nodes([decode.prefix for decode in decodes], 0, len(decodes), 0, 0, MAX_DEPTH))
    if not nodes:
        return Sharing(np.zeros(0, np.int32), spans, np.zeros((0, TILE_FIELDS), np.int32))
    lengths = [decode.end_row - decode.first_row for decode in decodes]
    bounds = [0, *accumulate(length * q_per_kv for length in lengths)]
    firsts = [range(bounds[node.first], bounds[node.end], tile_queries) for node in nodes]
    work = sum(
        len(each) * (node.stop - node.start) for node, each in zip(nodes, firsts, strict=True)
    )
    longest = max(node.stop for node in nodes)
    part_tokens = max(MIN_PART_TOKENS, -(-work // programs(kv_heads)), longest // MAX_PARTS)
    part_tokens += -part_tokens % BLOCK_TOKENS

    tiles: list[tuple[int, ...]] = []
    shared = np.zeros((len(decodes), SPAN_FIELDS), np.int32)
    for node, queries in zip(nodes, firsts, strict=True):
        parts, table = int(shared[node.first, 1]), decodes[node.first].table
        for start in range(node.start, node.stop, part_tokens):
            stop = min(start + part_tokens, node.stop)
            tiles += [(first, queries.stop, start, stop, table, parts) for first in queries]
            parts += 1
        shared[node.first : node.end, :2] = node.stop, parts

    members = np.array([row for d in decodes for row in range(d.first_row, d.end_row)], np.int32)
    spans[members] = shared.repeat(lengths, axis=0)
    spans[:, 2] = spans[:, 1].cumsum() - spans[:, 1]
    return Sharing(members, spans, np.array(tiles, np.int32))


def _nodes(
    prefixes: list[bytes], first: int, end: int, covered: int, agreed: int, depth: int
) -> Iterator[_Node]:
    """The nodes of sorted prefixes that agree for `agreed` blocks, each before those below it.

    Nodes above cover their first `covered` blocks, and `depth` more may follow.
    """
    low, high = agreed * _BLOCK_BYTES, (agreed + MIN_NODE_TOKENS // BLOCK_TOKENS) * _BLOCK_BYTES
    for following, group in groupby(prefix[low:high] for prefix in prefixes[first:end]):
        count = len(list(group))
        if count > 1 and len(following) == high - low:
            common = _common_blocks(prefixes[first], prefixes[first + count - 1])
            if (count - 1) * (common - covered) * BLOCK_TOKENS < MIN_SAVED_TOKENS:
                yield from _nodes(prefixes, first, first + count, covered, common, depth)
            else:
                yield _Node(first, first + count, covered * BLOCK_TOKENS, common * BLOCK_TOKENS)
                if depth > 1:
                    yield from _nodes(prefixes, first, first + count, common, common, depth - 1)
        first += count


def _common_blocks(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    return (int(differs.argmax()) if differs.any() else size) // _BLOCK_BYTES
