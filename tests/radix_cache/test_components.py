"""What makes a prefix usable for a sliding window and for recurrent state."""

from radix_cache import STATE, WINDOW, Full, Prefix, State, Window
from tests.radix_cache.cache import Cache, ids


def test_slots_behind_the_window_go_first_and_the_prefix_stays_usable():
    cache = Cache(Full(100), Window(100, window=4))
    cache.serve(ids(0, 20))
    cache.evict(1, WINDOW)
    assert (cache.tree.used, cache.tree.pool(WINDOW).used) == (20, 4)
    assert (cache.cached(ids(0, 20)), cache.cached(ids(0, 19))) == (20, 0)


def test_a_dropped_window_falls_back_to_the_longest_usable_prefix():
    cache = Cache(Full(100), Window(100, window=4))
    cache.serve(ids(0, 8))
    cache.serve(ids(0, 20))
    cache.serve(ids(0, 8))
    cache.evict(5, WINDOW)
    assert [cache.cached(ids(0, length)) for length in (20, 18, 12)] == [20, 8, 8]
    assert cache.serve(ids(0, 18)) == 8
    assert cache.cached(ids(0, 18)) == 18


def test_a_lease_locks_only_its_window():
    cache = Cache(Full(100), Window(100, window=4))
    cache.serve(ids(0, 20))
    lease = cache.tree.acquire(Prefix(ids(0, 10)), 0)
    assert (cache.tree.locked, cache.tree.pool(WINDOW).locked) == (10, 4)
    assert len(cache.tree.slots(lease, WINDOW)) == 4


def test_a_checkpoint_before_the_generation_header_survives_a_rewritten_turn():
    cache = Cache(Full(100), State(4))
    history, header = ids(0, 10), [50, 51]
    cache.serve(history + header + [60])
    assert cache.cached([*history, 50, 70]) == 0
    cache.serve(history)
    assert cache.cached([*history, 50, 70]) == 10


def test_a_leaf_that_loses_its_checkpoint_frees_its_attention_slots():
    cache = Cache(Full(100), State(4))
    cache.serve(ids(0, 10))
    cache.serve(ids(0, 30))
    cache.serve(ids(0, 10))
    cache.evict(1, STATE)
    assert (cache.tree.used, cache.cached(ids(0, 30))) == (10, 10)
    cache.audit()
