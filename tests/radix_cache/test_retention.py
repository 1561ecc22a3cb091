"""Sessions outlast normal prefixes, protected ones outlast sessions, and pins stay."""

import pytest

from radix_cache import Full, PinRefused, Prefix, State, Window
from tests.radix_cache.cache import Cache, ids

A, B, C, D = (ids(start, 10) for start in (0, 100, 200, 300))


def flood(cache):
    for start in range(1000, 1000 + 10 * cache.tree.capacity, 10):
        cache.serve(ids(start, 10))


def retentions(cache):
    return [row.retention for row in cache.tree.snapshot()]


def cache_of(*keys, capacity=100):
    cache = Cache(Full(capacity))
    for key in keys:
        cache.serve(key)
    return cache


@pytest.mark.parametrize("others", [(), (Window(100, window=4), State(8))])
def test_a_flood_leaves_a_protected_prefix(others):
    cache = Cache(Full(100), *others)
    cache.serve(A)
    cache.serve(B)
    cache.tree.protect(Prefix(A), 0)
    flood(cache)
    assert (cache.cached(A), cache.cached(B)) == (10, 0)


def test_retention_outranks_recency():
    cache = cache_of(A, B, C, D)
    cache.tree.pin("pin", Prefix(A), 0)
    cache.tree.protect(Prefix(B), 0)
    cache.tree.hold_session("chat", Prefix(C), 0, lifetime=100)
    cache.serve(D)
    for left in ([10, 10, 10, 0], [10, 10, 0, 0], [10, 0, 0, 0], [10, 0, 0, 0]):
        cache.evict(10)
        assert [cache.cached(key) for key in (A, B, C, D)] == left


def test_past_the_share_the_least_recently_used_loses_protection():
    cache = cache_of(A, B, C)
    for key in (A, B, A, C):
        cache.tree.protect(Prefix(key), 0)
    assert retentions(cache) == ["protected", "normal", "protected"]


def test_a_prefix_larger_than_the_share_has_its_head_protected():
    cache = cache_of(ids(0, 60))
    assert cache.tree.protect(Prefix(ids(0, 60)), 0) == 25
    assert retentions(cache) == ["protected", "normal"]


def test_a_pin_past_the_share_is_refused_with_the_numbers():
    cache = cache_of(A, B, C, capacity=50)
    cache.tree.pin("a", Prefix(A), 0)
    cache.tree.pin("b", Prefix(B), 0)
    with pytest.raises(PinRefused, match=r"needs 10 more .* hold 20 and may hold 25"):
        cache.tree.pin("c", Prefix(C), 0)
    assert retentions(cache) == ["pinned", "pinned", "normal"]
    cache.tree.pin("b", Prefix(C), 0)
    assert retentions(cache) == ["pinned", "normal", "pinned"]


def test_a_pin_survives_a_split_and_a_flush_until_its_time_is_up():
    cache = cache_of(A)
    cache.tree.pin("a", Prefix(A), now=0, lifetime=60)
    cache.serve(A[:5] + B)
    cache.give_back(cache.tree.flush(59))
    assert retentions(cache) == ["pinned", "pinned"]
    cache.give_back(cache.tree.flush(60))
    assert cache.tree.node_count == 0


def test_a_session_follows_its_last_turn_until_closed_or_timed_out():
    cache = cache_of(A, B, C)
    cache.tree.hold_session("one", Prefix(A), now=0, lifetime=10)
    cache.tree.hold_session("two", Prefix(C), now=0, lifetime=10)
    cache.tree.hold_session("one", Prefix(B), now=5, lifetime=10)
    assert retentions(cache) == ["normal", "session", "session"]
    cache.tree.expire(10)
    assert retentions(cache) == ["normal", "session", "normal"]
    assert [cache.tree.close_session("one") for _ in range(2)] == [True, False]
    assert retentions(cache) == ["normal"] * 3


def test_memory_pressure_evicts_only_the_tail_of_a_session():
    cache = cache_of(A, capacity=15)
    cache.tree.hold_session("chat", Prefix(A), 0, lifetime=100)
    cache.serve(B)
    cache.serve(C)
    assert (cache.cached(A), cache.cached(B)) == (5, 0)
    cache.audit()
