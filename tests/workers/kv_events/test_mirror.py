"""The tree and the marks that follow from an engine's events."""

import random
from array import array
from collections import Counter

import msgspec
import pytest

from bus.cache import Chain, FinishedRequest, MarksReport, TreeReport
from fleet.live.mirror import TreeMirror
from gateway.routing.index import Index
from radix_cache import Prefix
from tests.workers.kv_events.events import BLOCK, payload, removed, stored
from workers.kv_events import marks, mirror, tree
from workers.kv_events.mirror import CacheMirror
from workers.kv_events.wire import EventsLost, decode


class Followed:
    """A worker's mirror, with the copies that control and a gateway build from its reports."""

    def __init__(self, counts_copies=True):
        self.mirror = CacheMirror(counts_copies=counts_copies)
        self.copy, self.index, self.events = TreeMirror("e", exact=True), Index(), []
        self._sequence = 0

    def step(self, *events, rank=0):
        self.mirror.apply(decode(payload(*events), rank), rank, now=1.0)
        self.report()

    def finish(self, request_id, segments, prompt, cached=0):
        """`segments` maps each hash to the gateway's estimate of its tokens."""
        hashes, sizes = (array("q", each).tobytes() for each in (segments, segments.values()))
        request = FinishedRequest(
            request_id=request_id,
            chain=Chain("acme", hashes, sizes),
            estimated_tokens=sum(segments.values()),
            prompt_tokens=prompt,
            cached_tokens=cached,
        )
        self.mirror.finished(request, now=2.0)
        self.report()

    def report(self):
        head = {"endpoint": "e", "boot_id": "b", "sequence": self._sequence, "at": 1.0}
        self._sequence += 1
        changes = self.mirror.journal.changes(whole=False)
        self.copy.apply(TreeReport(**head, **changes._asdict(), capacity_tokens=0), whole=False)
        self.events += changes.events
        dropped, held = self.mirror.marks.changes()
        self.index.apply(MarksReport(**head, dropped=dropped, held=held))

    def held(self, *hashes):
        return self.index.match("e", Prefix(array("q", hashes).tobytes(), "acme")).segments

    def shape(self, parent=None):
        """Each node's blocks and tier, with its children."""
        children = [each for each in self.copy.nodes.values() if each.parent == parent]
        return sorted((it.tokens // BLOCK, it.tier, *self.shape(it.node_id)) for it in children)

    def evicted(self):
        return [(it.tokens // BLOCK, it.reason) for it in self.events if it.kind == "evict"]


@pytest.fixture
def engine():
    return Followed()


def test_prompts_branch_and_a_reply_grows_in_its_requests_node(engine):
    engine.step(stored([1, 2, 3], tag="a/acme"))
    engine.step(stored([4], 3, "a/acme"), stored([5, 6], 2, "b/acme"), stored([9]))
    assert engine.shape() == [(1, "device"), (2, "device", (2, "device"), (2, "device"))]
    tenants = Counter(node.tenant for node in engine.copy.nodes.values())
    assert tenants == {"acme": 3, mirror.NO_TENANT: 1}
    engine.step(removed(4), removed(3), removed(6))
    assert engine.shape() == [(1, "device"), (2, "device", (1, "device"))]
    assert sorted(engine.evicted()) == [(1, "capacity"), (2, "capacity")]


@pytest.mark.parametrize(("counts_copies", "left"), [(True, 2), (False, 1)])
def test_only_vllm_keeps_a_block_that_was_stored_twice_and_removed_once(counts_copies, left):
    engine = Followed(counts_copies)
    engine.step(stored([1, 2]), stored([2], 1))
    assert engine.copy.summary.used_tokens == 2 * BLOCK
    engine.step(removed(2))
    assert engine.copy.summary.used_tokens == left * BLOCK


def test_blocks_after_a_removed_one_are_gone_until_it_is_stored_again(engine):
    engine.step(stored([1, 2, 3, 4], tag="a/acme"))
    engine.step(removed(2))
    assert (engine.shape(), engine.evicted()) == (
        [(1, "device")],
        [(1, "capacity"), (2, "capacity")],
    )
    engine.step(removed(4), stored([2], 1, "b/acme"))
    assert engine.shape() == [(3, "device")]


def test_a_block_is_shown_in_its_fastest_tier(engine):
    engine.step(stored([1, 2, 3], tag="a/acme"))
    engine.step(*(stored([block], medium="CPU", size=0) for block in (1, 2, 3, 77)))
    engine.step(stored([1, 2], medium="STORAGE", ownership="shared"))
    assert engine.shape() == [(3, "device")]
    engine.step(removed(3))
    engine.step(removed(2))
    assert engine.shape() == [(1, "device", (2, "host"))]
    engine.step(stored([2], 1, "b/acme"), removed(3, medium="CPU"))
    assert engine.shape() == [(2, "device")]
    kinds = [event.kind for event in engine.events]
    assert kinds == ["insert", "demote", "demote", "promote", "evict"]


def test_each_rank_has_a_cache_of_its_own(engine):
    for rank in (0, 1):
        engine.step(stored([1, 2]), rank=rank)
    engine.step(stored([3], 2), removed(9), rank=1)
    assert engine.shape() == [(2, "device"), (3, "device")]
    engine.step({"type": "AllBlocksCleared"}, {"type": "OfALaterRelease"}, rank=0)
    assert (engine.shape(), engine.evicted()) == ([(3, "device")], [(2, "flush")])


def test_an_eviction_drops_the_segments_that_ended_in_its_blocks(engine):
    engine.step(stored(range(1, 11), tag="a/acme"))
    engine.finish("a", {11: 200, 12: 100, 13: 100}, prompt=10 * BLOCK + 5)
    assert engine.held(11, 12, 13) == 3
    engine.step(removed(10))
    assert engine.held(11, 12, 13) == 2
    engine.step(*map(removed, (9, 8, 7, 6)))
    assert engine.held(11, 12, 13) == 1
    engine.step(removed(1))
    assert (engine.held(11), engine.mirror.marks.everything()) == (0, ())


def test_a_shared_segment_outlasts_the_prompt_that_overestimated_it(engine):
    engine.step(stored([1, 2, 3, 4, 5, 6], tag="a/acme"))
    engine.finish("a", {11: 400, 12: 200}, prompt=6 * BLOCK)
    engine.step(stored([23, 24, 25], 2, "b/acme"))
    engine.finish("b", {11: 400, 22: 100}, prompt=5 * BLOCK, cached=2 * BLOCK)
    engine.step(removed(3, 4, 5, 6))
    assert (engine.held(11, 12), engine.held(11, 22)) == (1, 2)


def test_a_request_that_stored_nothing_still_counts_as_a_hit(engine):
    engine.step(stored([1, 2, 3], tag="a/acme"))
    engine.finish("a", {11: 40, 12: 10}, prompt=3 * BLOCK + 4)
    engine.finish("b", {11: 40, 22: 12}, prompt=3 * BLOCK + 6, cached=3 * BLOCK)
    [node] = engine.copy.nodes.values()
    assert (node.hits, node.last_accessed, engine.held(11, 22)) == (1, 2.0, 2)
    assert engine.copy.requests.through(node.node_id, engine.copy.nodes, 9) == ["b", "a"]


def test_segments_that_were_evicted_or_never_computed_are_not_held(engine):
    engine.step(stored([1, 2, 3, 4, 5, 6], tag="a/acme"))
    engine.step(removed(3, 4, 5, 6))
    engine.finish("a", {11: 32, 12: 64}, prompt=6 * BLOCK)
    engine.step(stored([21, 22], tag="hung-up/acme"))
    engine.finish("hung-up", {21: 32, 22: 64}, prompt=None, cached=None)
    assert (engine.held(11, 12), engine.held(21, 22)) == (1, 1)


def test_a_hybrid_model_holds_a_prompt_only_with_its_state(engine):
    state = {"group_idx": 0, "kv_cache_spec_kind": "mamba"}
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    engine.step(stored([2, 4], tag="a/acme", **state), stored([1, 2, 3, 4], tag="a/acme", **full))
    engine.finish("a", {11: 16, 12: 16, 13: 32}, prompt=4 * BLOCK + 1)
    assert (engine.shape(), engine.held(11, 12, 13)) == ([(4, "device")], 3)
    engine.step(removed(4, group_idx=0))
    assert (engine.shape(), engine.held(11, 12, 13)) == ([(4, "device")], 2)
    engine.step(removed(2, group_idx=0))
    assert engine.held(11, 12, 13) == 0


def test_a_report_holds_no_token_salt_or_block_hash(engine):
    salt, token, block = "5a17" * 16, 0x01020304, 0x1122334455667788
    event = stored([block], tag="a/acme", extra_keys=[[salt]], cache_salt=salt)
    engine.step(event | {"token_ids": [token] * BLOCK})
    engine.finish("a", {11: 16}, prompt=BLOCK)
    everything = engine.mirror.journal.changes(whole=True), engine.mirror.marks.everything()
    sent = msgspec.msgpack.encode((everything, engine.events))
    assert b"acme" in sent
    private = [salt.encode(), token.to_bytes(4), block.to_bytes(8), block.to_bytes(8, "little")]
    assert not [each for each in private if each in sent]


def test_what_it_cannot_follow_is_not_passed_off_as_exact(engine, monkeypatch):
    engine.step(stored([7], 99, size=4))  # a part of a block
    with pytest.raises(EventsLost, match="never reported"):
        engine.step(stored([1, 2], 99))
    with pytest.raises(EventsLost, match="format"):
        engine.step(["BlockStored", [1], None, [7], 1])
    monkeypatch.setattr(mirror, "MAX_BLOCKS", 10)
    with pytest.raises(EventsLost, match="over 10 blocks"):
        engine.step(stored(range(11)))


def test_the_oldest_marks_make_room(engine, monkeypatch):
    monkeypatch.setattr(marks, "MAX_MARKS", 4)
    for number in (10, 20, 30):
        engine.step(stored([number, number + 1], tag=f"{number}/acme"))
        engine.finish(str(number), {number: 16, number + 1: 16}, prompt=2 * BLOCK)
    assert [engine.held(each, each + 1) for each in (10, 20, 30)] == [0, 2, 2]


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_stores_and_removals_gives_the_reachable_blocks(seed, monkeypatch):
    """A block is named by its path, as b"aab". The model counts its copies in each tier."""
    monkeypatch.setattr(tree, "MAX_NODE_BLOCKS", 5)
    draw, engine = random.Random(seed), Followed()
    copies = {"GPU": Counter(), "CPU": Counter()}
    for number in range(150):
        events, path = [], b""
        for _ in range(draw.randint(1, 3)):
            medium = draw.choice(("GPU", "GPU", "CPU"))
            if draw.random() < 0.4:
                path = bytes(draw.choices(b"aaaab", k=draw.randint(1, 12)))
                blocks = [path[: end + 1] for end in range(len(path))]
                held = next((n for n, it in enumerate(blocks) if not copies[medium][it]), 0)
                first = draw.randint(max(0, held - 1), held)
                events.append(
                    stored(blocks[first:], path[:first] or None, f"{number}/acme", medium)
                )
                copies[medium].update(blocks[first:])
            elif held := sorted(copies[medium].elements()):
                start = draw.randrange(len(held))
                gone = held[start : start + draw.randint(1, 8)][:: draw.choice((1, -1))]
                events += [removed(block, medium=medium) for block in gone]
                copies[medium] -= Counter(gone)
        engine.step(*events)
        segments = {hash(path[: end + 1]): BLOCK for end in range(len(path))}
        engine.finish(str(number), segments, prompt=len(path) * BLOCK + 1)

        present = copies["GPU"] + copies["CPU"]
        usable = [it for it in present if all(it[: n + 1] in present for n in range(len(it)))]
        expected = Counter((len(it), "device" if copies["GPU"][it] else "host") for it in usable)
        assert Counter(_blocks(engine.shape())) == expected
        chains = engine.mirror.marks.everything()
        assert all(engine.held(*array("q", it.hashes)) == len(it.hashes) // 8 for it in chains)

    engine.step(*(removed(*each.elements(), medium=medium) for medium, each in copies.items()))
    assert (engine.shape(), engine.index.endpoints["e"].tree.used) == ([], 0)
    assert (engine.mirror._tree.blocks, engine.mirror._tree.node_count) == ({}, 0)


def _blocks(shape, start=0):
    for length, tier, *children in shape:
        yield from ((start + number + 1, tier) for number in range(length))
        yield from _blocks(children, start + length)
