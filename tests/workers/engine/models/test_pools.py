"""What a model has cached can be copied, moved out and back, and continued from."""

import numpy as np
import pytest
import torch

from ace_kernels import PAGE_TOKENS, Chunk, select_backend
from ace_kernels.reference import ReferenceBackend
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.models import Model, read_config
from workers.engine.models.checkpoint import Checkpoint

TOKENS = np.random.default_rng(0).integers(256, size=90)
SLOTS = {"full": 12 * PAGE_TOKENS, "window": 12 * PAGE_TOKENS, "state": 3}
FIRST, SECOND = np.arange(12, dtype=np.int32).reshape(2, 6)


def tiny(folder, family, backend):
    save_chat_model(folder, family)
    return Model(read_config(folder), Checkpoint(folder), backend)


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return select_backend("auto", 1, "cpu") if request.param == "native" else ReferenceBackend()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "granite"])
def test_slots_moved_to_other_pools_give_the_same_bits(tmp_path, family, backend):
    model, cached = tiny(tmp_path, family, backend), 70
    source, target = model.new_pools(SLOTS), model.new_pools(SLOTS)
    model.forward([model.chunk(TOKENS[:cached], 0, FIRST, 0)], source)
    for name, pool in target.items():
        pool.storage.view(torch.uint8).fill_(0xFF)
        oldest = cached - model.config.window + 1 if name == "window" else 0
        slots = np.array([0]) if name == "state" else np.arange(oldest, cached)
        shift = 2 if name == "state" else SECOND[0] * PAGE_TOKENS
        pool.write(slots + shift, source[name].read(slots))

    moved = model.forward([model.chunk(TOKENS[cached:], cached, SECOND, 3, state=2)], target)
    stayed = model.forward([model.chunk(TOKENS[cached:], cached, FIRST, 3)], source)
    assert torch.equal(moved, stayed)


def test_a_prefix_reused_through_a_copied_page_gives_the_same_bits(tmp_path):
    model = tiny(tmp_path, "llama", select_backend("auto", 1, "cpu"))
    pools = model.new_pools(SLOTS)
    first, forked, fresh = np.array([[0, 1, 2], [0, 3, 4], [5, 6, 7]], np.int32)
    model.forward([Chunk(np.concatenate([TOKENS[:21], TOKENS[:9]]), 0, first)], pools)
    pools["full"].copy_page(1, 3)
    chunks = [Chunk(TOKENS[21:40], 21, forked, 1), Chunk(TOKENS[:40], 0, fresh, 1)]
    warm, cold = model.forward(chunks, pools)
    assert torch.equal(warm, cold)


def test_two_sequences_continue_from_one_checkpoint_and_leave_it_whole(tmp_path, backend):
    model = tiny(tmp_path, "granite", backend)
    pools = model.new_pools(SLOTS)
    model.forward([Chunk(TOKENS[:16], 0, FIRST, state=(-1, 0))], pools)
    checkpoint = pools["state"].read([0])
    tables = {1: FIRST, 2: np.concatenate([FIRST[:1], SECOND])}
    forks = [Chunk(TOKENS[16:], 16, table, 1, state=(0, slot)) for slot, table in tables.items()]
    logits = model.forward(forks, pools)
    assert torch.equal(pools["state"].read([0]), checkpoint)
    cold = model.forward([Chunk(TOKENS, 0, SECOND, 1, state=(0, 0))], pools)
    torch.testing.assert_close(logits, cold.expand(2, -1), atol=1e-4, rtol=0)


def test_window_pages_that_have_slid_out_are_not_needed(tmp_path, backend):
    model = tiny(tmp_path, "gemma3", backend)
    pools = model.new_pools(SLOTS)
    model.forward([model.chunk(TOKENS[:63], 0, FIRST, 0)], pools)
    expected = model.forward([model.chunk(TOKENS[63:], 63, FIRST, 1)], pools)
    slid = np.where(FIRST < 2, -1, FIRST)
    assert torch.equal(model.forward([Chunk(TOKENS[63:], 63, FIRST, 1, slid)], pools), expected)
    with pytest.raises(ValueError, match="Window page numbers"):
        model.forward([Chunk(TOKENS[62:], 62, FIRST, 1, slid)], pools)


def test_reads_and_writes_stay_inside_the_pool(tmp_path, backend):
    pool = tiny(tmp_path, "llama", backend).new_pools(SLOTS)["full"]
    for slot in (-1, pool.slots):
        with pytest.raises(ValueError, match="Slots must lie"):
            pool.read([slot])
    with pytest.raises(ValueError, match=f"rows of {pool.slot_bytes} bytes"):
        pool.write([0], pool.read([0])[:, 1:])


ONE = TOKENS[:1]


@pytest.mark.parametrize(
    ("family", "chunks", "cause"),
    [
        ("llama", [Chunk(np.array([259]), 0, FIRST)], "Token ids"),
        ("llama", [Chunk(np.array([-1]), 0, FIRST)], "Token ids"),
        ("llama", [Chunk(ONE, 0, FIRST + 12)], "Page numbers"),
        ("llama", [Chunk(ONE, 0, FIRST - 1)], "Page numbers"),
        ("llama", [Chunk(ONE, 16, FIRST[:1])], "need 2 pages"),
        ("llama", [Chunk(ONE, -1, FIRST)], "start"),
        ("llama", [Chunk(ONE[:0], 0, FIRST)], "with tokens"),
        ("llama", [Chunk(ONE, 0, FIRST, logits=2)], "logits for 2"),
        ("gemma3", [Chunk(ONE, 0, FIRST)], "need window pages"),
        ("granite", [Chunk(ONE, 0, FIRST)], "need state slots"),
        ("granite", [Chunk(ONE, 0, FIRST, state=(0, 3))], "State slots"),
        ("granite", [Chunk(ONE, 1, FIRST, state=(-1, 0))], "State slots"),
        ("granite", [Chunk(ONE, 1, FIRST, state=(0, n)) for n in (0, 1)], "another"),
        ("granite", [Chunk(ONE, 0, FIRST, state=(0, 0))] * 2, "another"),
    ],
)
def test_a_step_never_reaches_outside_its_memory(tmp_path, family, chunks, cause):
    model = tiny(tmp_path, family, ReferenceBackend())
    pools = model.new_pools(SLOTS)
    with pytest.raises(ValueError, match=cause):
        model.forward(chunks, pools)
