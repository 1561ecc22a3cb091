"""Which prefixes a step's decodes read together. The kernel's own tests are elsewhere."""

import numpy as np
import pytest

pytest.importorskip("triton")

from ace_kernels import PAGE_TOKENS
from ace_kernels.gpu import sharing
from ace_kernels.gpu.attention_case import shuffled_tables
from ace_kernels.gpu.metadata import SHARED_TILES, GraphSize, capacity

KV_HEADS, Q_PER_KV, TILE = 8, 4, 64


def plan(tables, positions, lengths):
    ends = np.cumsum(lengths).tolist()
    decodes = [
        sharing.Decode.of(table, position, end - length, end, index)
        for index, (table, position, length, end) in enumerate(
            zip(tables, positions, lengths, ends, strict=True)
        )
    ]
    return sharing.plan_sharing(decodes, ends[-1], KV_HEADS, Q_PER_KV, TILE)


def random_tree(random, streams):
    """Each table continues a part of an earlier one. Some then differ in a single page."""
    tables, fresh = [np.arange(500, dtype=np.int32)], 500
    for _ in range(streams):
        parent = tables[random.integers(len(tables))]
        kept, own = random.integers(len(parent) + 1), random.integers(1, 200)
        table = np.array([*parent[:kept], *range(fresh, fresh + own)], np.int32)
        if random.random() < 0.2:
            table[random.integers(len(table))] = fresh + own
        tables.append(table)
        fresh += own + 1
    return tables[1:]


@pytest.mark.parametrize("seed", range(12))
def test_each_query_reads_its_own_prefix_once_and_only_what_it_may_see(seed):
    random = np.random.default_rng(seed)
    tables = random_tree(random, random.integers(2, 100))
    lengths = random.integers(1, 4, len(tables)).tolist()
    positions = [int(random.uniform(0.6, 1) * (len(each) * PAGE_TOKENS - 3)) for each in tables]
    members, spans, tiles = plan(tables, positions, lengths)

    owners = np.repeat(np.arange(len(tables)), lengths)
    parts = {(row, head): [] for row in range(len(owners)) for head in range(Q_PER_KV)}
    for first, end, start, stop, table, part in tiles.tolist():
        read = slice(start // PAGE_TOKENS, stop // PAGE_TOKENS)
        assert start < stop
        assert start % sharing.BLOCK_TOKENS == stop % sharing.BLOCK_TOKENS == 0
        for query in range(first, min(end, first + TILE)):
            row = members[query // Q_PER_KV]
            assert tables[table][read].tobytes() == tables[owners[row]][read].tobytes()
            parts[row, query % Q_PER_KV].append((part, start, stop))
    for (row, _), found in parts.items():
        tokens, count, _ = spans[row]
        assert tokens <= positions[owners[row]]
        assert [part for part, _, _ in found] == list(range(count))
        assert [0, *(stop for _, _, stop in found)] == [*(start for _, start, _ in found), tokens]
    slots = [first + part for _, count, first in spans.tolist() for part in range(count)]
    assert slots == list(range(len(slots)))
    assert len(slots) <= sharing.most_slots(len(members), KV_HEADS, Q_PER_KV, TILE)
    assert len(tiles) <= capacity(SHARED_TILES, GraphSize(len(owners), len(tables)))


def test_128_streams_on_one_prefix_share_all_its_whole_blocks_in_one_round_of_programs():
    _, spans, tiles = plan(shuffled_tables(128, 8100, 8000), [8099] * 128, [1] * 128)
    assert set(spans[:, 0]) == {7936}
    assert len(tiles) == sharing.programs(KV_HEADS)


def test_a_node_below_a_shared_one_is_shared_too():
    tables = shuffled_tables(8, 9000, 1024)
    tables[5:, :512] = tables[5, :512]
    assert plan(tables, [8999] * 8, [1] * 8).spans[:, 0].tolist() == [1024] * 5 + [8192] * 3


@pytest.mark.parametrize(("streams", "shared"), [(1, 8000), (200, 240), (2, 1024)])
def test_what_saves_little_is_not_shared(streams, shared):
    planned = plan(shuffled_tables(streams, 8100, shared), [8099] * streams, [1] * streams)
    assert not len(planned.tiles)
    assert not planned.spans.any()
