"""Admission by working set, mostly on simulated engines."""

import random
from functools import cache

import numpy as np
import pytest

from bus.cache import Flow
from gateway.queue import Turn
from gateway.queue.working_set import WorkingSet
from gateway.simulator import Request, Setup, Trace, simulate_load

CAPACITY = 5 * 64 * 512  # five of the conversations below


@cache
def agents_trace(turns=40):
    """Sessions of about 30,000 tokens that grow by a block a turn, with pauses of a few seconds."""
    rng, requests = random.Random(1), []
    for session in range(40):
        at = 0.0
        for turn in range(turns):
            blocks = np.arange(40 + turn) + 1000 * session
            requests.append(Request(at, 512 * len(blocks), 100, blocks, str(session)))
            at += 4 + rng.expovariate(1 / 2)
    return Trace(requests)


def compare(agents, engines=1, host_tokens=0):
    setup = Setup(CAPACITY, engines, "lru", host_tokens=host_tokens)
    return [
        simulate_load(agents_trace(), setup, agents, queue=queue, seconds=600)
        for queue in (False, True)
    ]


@pytest.mark.parametrize("engines", [1, 2])
def test_agents_that_outgrow_the_cache_keep_their_hits(engines):
    without, queued = compare(16 * engines, engines)
    assert without.total.hit_rate < 0.1
    assert queued.total.hit_rate > 0.6
    assert queued.turns_per_hour > 1.4 * without.turns_per_hour
    assert queued.ttft_p50_ms < without.ttft_p50_ms / 10
    assert queued.ttft_max_ms < 3 * without.ttft_max_ms


def test_below_capacity_nothing_waits():
    without, queued = compare(3)
    assert queued == without


def test_a_host_tier_counts_as_room():
    without, queued = compare(10, host_tokens=3 * CAPACITY)
    assert queued.turns_per_hour >= 0.99 * without.turns_per_hour


def test_requests_that_never_come_back_hold_no_room():
    requests = [Request(0, 512 * 40, 100, np.arange(40) + 100 * each) for each in range(50)]
    without, queued = (
        simulate_load(Trace(requests), Setup(CAPACITY), 16, queue=queue, seconds=300)
        for queue in (False, True)
    )
    assert queued.turns_per_hour >= 0.99 * without.turns_per_hour


def test_a_shared_prefix_counts_once():
    room = WorkingSet()
    first, second = (Turn(Flow(), [1, last], [1000, 10], 1010, 0.0) for last in (2, 3))
    room.start(first)
    room.start(second)
    assert room.tokens == 1020
    room.finish(first, hold_until=5.0)
    room.finish(second, hold_until=None)
    assert room.tokens == 1010
    room.expire(5.0)
    assert room.tokens == 0
