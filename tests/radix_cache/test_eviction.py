"""Least recently used goes first, leases stay, and each removal emits an event."""

from random import Random

from radix_cache import EventKind, Full, Prefix
from tests.radix_cache.cache import Cache, ids


def test_hits_are_exactly_those_of_a_flat_lru():
    random, capacity = Random(0), 40
    cache, used_at, keys = Cache(Full(capacity)), {}, [[]]
    for now in range(2000):
        key = random.choice(keys[-20:])[: random.randint(0, 12)] + random.choices(range(4), k=3)
        keys.append(key)
        heads = [tuple(key[: at + 1]) for at in range(len(key))]
        assert cache.serve(key) == sum(head in used_at for head in heads)
        used_at.update(dict.fromkeys(heads, now))
        while len(used_at) > capacity:
            del used_at[min(used_at, key=lambda head: (used_at[head], -len(head)))]


def test_a_long_leaf_loses_only_its_tail_unless_asked():
    cache = Cache(Full(100))
    cache.serve(ids(0, 100))
    cache.evict(10)
    assert cache.cached(ids(0, 100)) == 90
    cache.evict(10, trim=False)
    assert cache.tree.used == 0


def test_both_halves_of_a_split_stay_locked():
    cache = Cache(Full(10))
    cache.serve([1, 2, 3, 4])
    lease = cache.tree.acquire(Prefix([1, 2, 3, 4]), 0)
    cache.serve([1, 2, 9])
    assert [node.ref_count for node in cache.tree.nodes()] == [1, 1, 0]
    assert (cache.tree.locked, cache.tree.evictable) == (4, 1)
    cache.evict(10)
    cache.give_back(cache.tree.flush(0))
    assert cache.tree.used == 4
    cache.tree.release(lease, 0)
    assert (cache.tree.locked, cache.tree.evictable) == (0, 4)
    cache.audit()


def test_an_eviction_event_has_its_reason_age_and_hits():
    cache = Cache(Full(3))
    cache.serve([1, 2, 3])
    cache.serve([1, 2, 3])
    cache.now += 60
    cache.evict(3)
    event = cache.events[-1]
    assert (event.kind, event.reason, event.age) == (EventKind.EVICT, "capacity", 60)
    assert (event.node.hits, event.node.size) == (1, 3)


def test_drop_takes_the_last_element_and_all_below():
    cache = Cache(Full(10))
    cache.serve([1, 2, 3, 4])
    cache.serve([1, 2, 3, 5])
    cache.give_back(cache.tree.drop(Prefix([1, 7]), 0))
    assert cache.tree.used == 5
    cache.give_back(cache.tree.drop(Prefix([1, 2]), 0))
    assert [node.key.tolist() for node in cache.tree.nodes()] == [[1]]
    cache.audit()


def test_flush_keeps_to_the_namespaces_named():
    cache = Cache(Full(10))
    cache.serve([1], "a")
    cache.serve([1], "b")
    cache.tree.flush(0, ["a"])
    assert [node.namespace for node in cache.tree.nodes()] == ["b"]
