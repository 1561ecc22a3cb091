"""Which steps replay a CUDA graph: each decode and short prefill, in the smallest that holds it."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from ace_kernels import AttentionShape, Batch, Chunk, StateShape
from ace_kernels.gpu.graphs import Graphs
from ace_kernels.gpu.metadata import CHANGES, build_metadata
from ace_kernels.gpu.resident import ResidentArrays
from ace_kernels.gpu.stream import Stream
from ace_kernels.gpu.tiles import TilesKey, cut_tiles, most_tiles
from ace_kernels.reference import ReferenceBackend

PAGES = np.arange(64, dtype=np.int32)


def arrays_of(lengths, q_per_kv):
    backend = ReferenceBackend(torch.bfloat16)
    pools = {
        "full": backend.new_pool(AttentionShape(1, q_per_kv, 1, 128), len(PAGES)),
        "state": backend.new_state_pool(StateShape(1, 1, 1, 1, 1, 2), 1),
    }
    chunks = [Chunk(np.ones(n, int), 700, PAGES, 1, state=(0, 0)) for n in lengths]
    batch, resident = Batch.of(chunks), ResidentArrays("cpu", 1 << 16)
    arrays = build_metadata(batch, pools, resident.put_tables(batch, pools))
    return arrays | {CHANGES: resident.take_changes()}


def replayed(lengths, q_per_kv=4):
    """The padded arrays that the graph's kernels would read."""
    graphs = Graphs(lambda _: None, arrays_of([1], q_per_kv), Stream("cpu"))
    graph = graphs.load(arrays_of(lengths, q_per_kv))
    return graph and graph.metadata


@pytest.mark.parametrize(
    ("lengths", "rows"), [([1], 1), ([1] * 3, 4), ([8, 1], 16), ([30], 32), ([1] * 256, 256)]
)
def test_a_step_is_padded_to_the_next_size_with_rows_that_are_stored_nowhere(lengths, rows):
    slots = replayed(lengths)["full"]
    assert len(slots) == rows
    assert (slots >= 0).tolist() == [row < sum(lengths) for row in range(rows)]


def test_a_long_prefill_is_launched_directly():
    assert replayed([257]) is None


@pytest.mark.parametrize("q_per_kv", [1, 3, 7, 16, 20])
def test_any_mix_of_chunks_fits_and_its_tiles_cover_each_query_once(q_per_kv):
    random = np.random.default_rng(q_per_kv)
    for _ in range(20):
        lengths = random.geometric(1 / random.integers(1, 60), size=256)
        lengths = lengths[lengths.cumsum() <= 256].tolist() or [256]
        covered = [
            query
            for name, tiles in replayed(lengths, q_per_kv).items()
            if isinstance(name, TilesKey) and not name.sampled_only
            for first, end, _, _, split, _ in tiles.tolist()
            if split == 0
            for query in range(first, min(end, first + name.queries))
        ]
        assert sorted(covered) == list(range(sum(lengths) * q_per_kv))


def decode_tiles(contexts, shared=0):
    """With the heads of Llama 8B."""
    name = TilesKey(False, True, 4, 16, window=1 << 30, most_splits=64, programs=64)
    rows = np.arange(len(contexts))
    runs = np.column_stack([rows, rows + 1, np.array(contexts) - 1 - rows, rows])
    return name, cut_tiles(runs, np.broadcast_to(shared, len(rows)), name)


def splits_by_stream(contexts, shared=0):
    return np.bincount(decode_tiles(contexts, shared)[1][:, 3]).tolist()


def test_only_a_context_with_more_than_its_share_of_the_tokens_is_split():
    assert splits_by_stream([8000]) == [32]
    assert splits_by_stream([1000] * 256) == [1] * 256
    assert splits_by_stream([1000] * 255 + [100_000]) == [1] * 255 + [19]
    on_a_prefix = [50_000] * 127 + [0]
    assert splits_by_stream([50_100] * 128, on_a_prefix) == [1] * 127 + [52]


def test_splits_stay_within_the_room_that_a_graph_has_for_them():
    random = np.random.default_rng(0)
    for _ in range(300):
        streams = int(2 ** random.uniform(0, 8))
        contexts = random.lognormal(8, random.uniform(0, 2), streams).astype(int) + 1
        name, tiles = decode_tiles(contexts)
        assert len(tiles) <= most_tiles(name, streams, streams)
        assert (tiles[name.most_partials :, 5] == 1).all()
