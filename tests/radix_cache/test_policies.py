"""The adaptive policy learns traffic that defeats LRU, and Belady's is the optimum."""

from functools import cache as memoized
from random import Random

import pytest

from benchmarks.cache.eviction_traffic import generate
from gateway.simulator import Setup, Trace, simulate
from radix_cache import Full, Prefix, next_uses
from radix_cache.policies.adaptive import history
from radix_cache.policies.base import Visit
from tests.radix_cache.cache import Cache, ids


def hit_rate(keys, capacity, policy, hints=None):
    cache = Cache(Full(capacity), policy=policy)
    hints = hints or [{}] * len(keys)
    hits = sum(cache.serve(key, **hint) for key, hint in zip(keys, hints, strict=True))
    cache.audit()
    return hits / sum(map(len, keys))


def test_a_loop_larger_than_the_cache_is_partly_kept():
    keys = [ids(100 * (turn % 30), 10) for turn in range(1500)]
    assert hit_rate(keys, 200, "lru") == 0
    assert hit_rate(keys, 200, "adaptive") > 0.5


def test_adaptive_learns_from_reply_lengths_which_prompts_are_reused():
    keys, hints = [], []
    for turn in range(1000):
        keys += [ids(100 * turn, 10), ids(100 * (turn - 8), 10), ids(-(10**6) - 100 * turn, 10)]
        hints += [{"reply_length": 500}, {"reply_length": 5}, {"reply_length": 5}]
    assert hit_rate(keys, 120, "lru", hints) == 0
    assert hit_rate(keys, 120, "adaptive", hints) > 0.3  # of a possible third


def test_a_system_prompt_outlives_a_flood_without_being_protected():
    system, cache, hits = ids(0, 40), Cache(Full(200), policy="adaptive"), []
    for turn in range(1, 2000):
        if turn % 20:
            cache.serve(ids(100 * turn, 40))
        else:
            hits.append(cache.serve(system + ids(100 * turn, 40)))
    assert sum(hits[20:]) > 0.9 * 40 * len(hits[20:])


def test_with_no_history_adaptive_is_lru():
    cache = Cache(Full(30), policy="adaptive")
    for start in (0, 100, 200, 0, 300):
        cache.serve(ids(start, 10))
    assert [cache.cached(ids(start, 10)) for start in (0, 100, 200, 300)] == [10, 0, 10, 10]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [-1000, -1, 10**6])
def test_a_clock_that_runs_back_stands_or_leaps_does_no_harm(step):
    cache = Cache(Full(50), policy="adaptive")
    for turn in range(200):
        cache.now += step  # `serve` adds a second
        cache.serve(ids(100 * (turn % 7), 10))
    assert cache.tree.used == 50
    cache.audit()


def test_history_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(history, "HISTORY_SIZE", 8)
    past = history.History()

    def turns(start):
        return past.record(Visit(Prefix(ids(start, 10)), 10, 0, 0.0), 10, 0.0)[-1].turns

    assert [turns(100 * number) for number in range(20)] == [0] * 20
    assert (turns(1900), turns(0), len(past.table())) == (1, 0, 8)


@pytest.mark.parametrize("seed", range(10))
def test_belady_gets_as_many_hits_as_any_choice_of_victims(seed):
    random, capacity, numbers = Random(seed), 5, {}
    words = [random.choices("ab", k=random.randint(1, 3)) for _ in range(14)]
    keys = [
        [numbers.setdefault(tuple(word[: at + 1]), len(numbers)) for at in range(len(word))]
        for word in words
    ]

    @memoized
    def most_hits(position, held):
        if position == len(keys):
            return 0
        wanted = held | set(keys[position])
        if len(wanted) > capacity:
            return max(most_hits(position, held - {gone}) for gone in held - set(keys[position]))
        return len(held & set(keys[position])) + most_hits(position + 1, wanted)

    hints = [{"next_use": uses} for uses in next_uses(keys)]
    best = most_hits(0, frozenset()) / sum(map(len, keys))
    assert hit_rate(keys, capacity, "belady", hints) == best


def test_adaptive_matches_lru_where_lru_is_optimal():
    trace = Trace(generate("recency").requests[:1000])
    lru, adaptive = (simulate(trace, Setup(50_000, policy=each)) for each in ("lru", "adaptive"))
    assert adaptive.total.hit_rate >= 0.99 * lru.total.hit_rate
