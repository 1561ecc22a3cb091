"""Demotion, loading back, failed copies and restarts."""

from dataclasses import replace

import numpy as np
import pytest

from radix_cache import FULL, Evict, Full, Prefix, Tier
from tests.radix_cache.cache import Cache, ids

A, B, C, D = (ids(start, 10) for start in (0, 100, 200, 300))


def cache_of(*keys):
    cache = Cache(Full(10, host=10, disk=10))
    for key in keys:
        cache.serve(key)
    return cache


def start_load(cache, key):
    lease = cache.tree.acquire(Prefix(key), 0, Tier.DISK)
    slots = {name: cache.take(name, count) for name, count in cache.tree.missing(lease).items()}
    return lease, cache.tree.load_back(lease, slots, 0)


def test_eviction_moves_each_prefix_one_tier_down():
    cache = cache_of(A, B, C, D)
    tiers = {
        node.key[0]: row.tier
        for node, row in zip(cache.tree.nodes(), cache.tree.snapshot(), strict=True)
    }
    assert tiers == {100: "disk", 200: "host", 300: "device"}
    assert [cache.cached(C, tier) for tier in Tier] == [0, 10, 10]


def test_device_slots_come_back_only_once_they_are_copied():
    cache = cache_of(A)
    evicted = cache.tree.evict(Evict(10, 0))
    assert len(evicted.freed[FULL]) == 0
    cache.audit()
    assert len(cache.tree.finish(evicted.transfer, 0)[FULL]) == 10
    with pytest.raises(ValueError, match="once"):
        cache.tree.finish(evicted.transfer, 0)


def test_a_node_split_and_abandoned_during_a_load_arrives_whole():
    cache = cache_of(A, B)
    lease, transfer = start_load(cache, A)
    assert not cache.tree.ready(lease)
    cache.tree.release(lease, 0)
    half = cache.tree.acquire(Prefix(A[:4]), 0, Tier.DISK)
    cache.give_back(cache.tree.flush(0))
    cache.give_back(cache.tree.finish(transfer, 0))
    assert cache.cached(A) == 10
    assert cache.tree.slots(half).tolist() == transfer.copies[0].target_slots[:4].tolist()
    cache.audit()


def test_what_was_loaded_back_is_demoted_again_without_a_copy():
    cache = cache_of(A, B)
    lease, transfer = start_load(cache, A)
    cache.tree.finish(transfer, 0)
    cache.tree.release(lease, 0)
    assert cache.tree.evict(Evict(10, 0)).transfer is None
    assert cache.cached(A, Tier.HOST) == 10


def test_a_failed_load_is_a_miss():
    cache = cache_of(A, B, C)
    lease, transfer = start_load(cache, A)
    cache.give_back(cache.tree.finish(transfer, 0, failed=transfer.copies))
    assert not cache.tree.ready(lease)
    with pytest.raises(LookupError):
        cache.tree.slots(lease)
    cache.tree.release(lease, 0)
    assert cache.cached(A, Tier.DISK) == 0
    cache.audit()


def test_a_normal_prefix_never_pushes_a_session_out_of_a_lower_tier():
    cache = cache_of(A)
    cache.tree.hold_session("chat", Prefix(A), 0, lifetime=100)
    for key in (B, C, D):
        cache.serve(key)
    assert cache.cached(A, Tier.HOST) == 10


def stopped():
    cache = cache_of(A, B, C)
    cache.settle(cache.tree.demote_all(0))
    return cache.tree.stored()


def test_a_clean_stop_saves_the_hottest_for_the_next_start():
    cache = cache_of()
    cache.tree.restore(stopped(), 0)
    assert [cache.cached(key, Tier.DISK) for key in (A, B, C)] == [0, 0, 10]
    cache.audit()


@pytest.mark.parametrize(
    "damage",
    [
        {"parent": 0},
        {"key": b"torn"},
        {"slots": {}},
        {"slots": {FULL: np.arange(9)}},
        {"slots": {FULL: np.arange(5, 15)}},
        {"slots": {FULL: np.zeros(10, int)}},
        {"slots": {"other": np.arange(10)}},
    ],
)
def test_a_list_that_does_not_fit_is_refused_whole(damage):
    cache = cache_of()
    with pytest.raises(ValueError, match=r"discard the list|no 'other' component"):
        cache.tree.restore([replace(record, **damage) for record in stopped()], 0)
    assert cache.tree.node_count == 0
