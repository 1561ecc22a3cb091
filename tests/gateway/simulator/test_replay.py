"""What a replay counts."""

from collections import OrderedDict

import pytest

from gateway.simulator import Setup, simulate
from radix_cache import POLICIES
from tests.gateway.simulator.traces import conversations, line, trace_of


def plain_lru(lines, blocks):
    """Cached tokens, by an ordered dict of blocks in place of the tree."""
    cache, cached = OrderedDict(), 0
    for each in lines:
        found = sum(block in cache for block in each["hash_ids"])
        cached += min(512 * found, each["input_length"])
        for block in reversed(each["hash_ids"]):
            cache[block] = cache.pop(block, None)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return cached


@pytest.mark.parametrize("blocks", [0, 3, 10, 100, 300, 10_000])
def test_lru_agrees_with_a_plain_model_to_the_token(blocks):
    lines = list(conversations(seed=blocks))
    outcome = simulate(trace_of(lines), Setup(blocks * 512 + 511, policy="lru"))
    assert outcome.total.cached_tokens == plain_lru(lines, blocks)
    assert outcome.total.prompt_tokens == sum(each["input_length"] for each in lines)


def test_a_partial_block_takes_a_whole_slot_and_a_reply_none():
    trace = trace_of([line([1], 10, reply=9999), line([2], 10), line([1], 10)])
    assert simulate(trace, Setup(1023)).total.cached_tokens == 0
    assert simulate(trace, Setup(1024)).total.cached_tokens == 10


def test_no_policy_beats_belady_and_all_agree_when_everything_fits():
    trace = trace_of(conversations(seed=1))
    small = {name: simulate(trace, Setup(60_000, policy=name)).total.hit_rate for name in POLICIES}
    assert small["belady"] > max(small["lru"], small["adaptive"])
    assert (
        len({simulate(trace, Setup(10**9, policy=name)).total.hit_rate for name in POLICIES}) == 1
    )


def test_locality_comes_near_one_pooled_cache_and_uses_every_engine():
    trace = trace_of(conversations(seed=2))
    pooled = simulate(trace, Setup(400_000))
    local = simulate(trace, Setup(100_000, engines=4))
    blind = simulate(trace, Setup(100_000, engines=4, routing="round_robin"))
    assert local.total.hit_rate > pooled.total.hit_rate - 0.03 > blind.total.hit_rate + 0.1
    assert blind.imbalance == 1 < local.imbalance < 1.35
    assert sum(engine.cached_tokens for engine in local.engines) == local.total.cached_tokens


@pytest.mark.parametrize("policy", POLICIES)
def test_prompts_with_no_blocks_or_less_than_one_are_served(policy):
    trace = trace_of([line([]), line([], 700), line([1], 5), line([1], 5)])
    outcome = simulate(trace, Setup(512, engines=2, policy=policy))
    assert (outcome.total.requests, outcome.total.prompt_tokens) == (4, 710)


def test_progress_rises_to_the_number_of_requests():
    done = []
    simulate(trace_of(conversations(seed=3)), Setup(10_000), done.append)
    assert done == [256, 400]


def cached_blocks(lines, blocks, **setup):
    return simulate(trace_of(lines), Setup(512 * blocks, **setup)).total.cached_tokens / 512


def test_a_reply_is_reused_and_takes_room_if_the_trace_has_its_ids():
    first, second = line([1]) | {"output_ids": [2]}, line([1, 2, 3], at=2)
    assert cached_blocks([first, second], 3) == 2
    other = line([7], at=1) | {"output_ids": [8]}
    assert cached_blocks([first, other, second], 3, policy="lru") == 1


def test_a_request_locks_its_room_for_its_duration():
    lines = [line([1]) | {"duration_ms": 10}, line([2], at=1), line([3], at=2), line([1], at=20)]
    assert cached_blocks(lines, 2, policy="lru") == 1


def test_what_was_cached_before_the_trace_began_is_a_hit():
    assert cached_blocks([line([1, 2]) | {"precached_length": 512}], 2) == 1


def test_a_pull_reuses_another_engines_prefix():
    lines, fleet = [line([1]), line([1, 2], at=1)], {"engines": 2, "routing": "round_robin"}
    assert [cached_blocks(lines, 4, ace_engines=ace, **fleet) for ace in (False, True)] == [0, 1]


def test_an_ace_engine_protects_a_static_prefix_that_recurs():
    asked = [line([1, 10 + at], at=at) | {"protected_length": 512} for at in (0, 1, 3)]
    lines = [*asked, line(list(range(20, 28)), at=2)]
    assert [cached_blocks(lines, 8, ace_engines=ace) for ace in (False, True)] == [1, 2]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_host_tier_hits_what_the_device_alone_would_lose(policy):
    lines = list(conversations(seed=1, requests=150))
    alone, tiered = (cached_blocks(lines, 60, policy=policy, host_tokens=n) for n in (0, 10**6))
    assert alone < tiered == cached_blocks(lines, 10_000)


def test_recorded_routing_follows_the_trace():
    lines = [line([1], at=at) | {"engine": engine} for at, engine in enumerate("aab")]
    outcome = simulate(trace_of(lines), Setup(512, engines=2, routing="recorded"))
    assert [engine.requests for engine in outcome.engines] == [2, 1]
