"""Recent traffic becomes a trace with each request's own counts, and the reuse that it allows."""

import io

import pytest

from fleet.planner.recording import as_trace
from fleet.planner.slowness import fit_slowness
from gateway.simulator import Setup, Trace, read_trace, simulate
from gateway.simulator.batching_engine import PER_STEP, prefill_seconds
from tests.fleet.traces import sent

RULES, DIGITS, QUESTION, ANSWER = (1, 200), (2, 50), (3, 10), (4, 30)
LOST = {"lost_prefix": True}


def replayed(*traffic):
    """Each request's prompt tokens, and those that a cache without limit would reuse."""
    requests = read_trace(io.BytesIO(as_trace(traffic, 1)), 1).requests
    totals = [
        simulate(Trace(requests[:count], 1), Setup(10**6)).total.cached_tokens
        for count in range(len(requests) + 1)
    ]
    return [(each.prompt_tokens, totals[n + 1] - totals[n]) for n, each in enumerate(requests)]


def test_each_request_keeps_its_own_counts_whatever_its_tokens_for_each_byte():
    traffic = (
        sent(0, RULES, QUESTION, prompt=150),
        sent(1, DIGITS, (5, 10), prompt=240, cached=3),
        sent(2, RULES, (6, 100), prompt=540, cached=140),
    )
    assert replayed(*traffic) == [(150, 0), (240, 3), (540, 140)]


def test_a_lost_prefix_has_the_length_that_another_request_found():
    traffic = (
        sent(0, RULES, QUESTION, prompt=150),
        sent(1, RULES, (5, 100), prompt=540, **LOST),
        sent(2, RULES, (6, 100), prompt=540, cached=140),
    )
    assert replayed(*traffic)[1] == (540, 140)


@pytest.mark.parametrize(("second_turn_reused", "third_turn_shares"), [(189, 239), (148, 200)])
def test_a_lost_turn_shares_the_reply_if_other_turns_did(second_turn_reused, third_turn_shares):
    first, second = (RULES, QUESTION), (RULES, QUESTION, ANSWER, (5, 10))
    traffic = (
        sent(0, *first, prompt=150, reply=40),
        sent(1, *second, prompt=200, cached=second_turn_reused, reply=40),
        sent(2, *second, (6, 30), (7, 10), prompt=250, **LOST),
    )
    assert replayed(*traffic)[2] == (250, third_turn_shares)


def test_a_prefix_that_was_cached_before_the_recording_is_a_hit():
    traffic = (
        sent(0, DIGITS, prompt=900),
        sent(1, (8, 128), RULES, QUESTION, prompt=340, cached=330),
    )
    assert replayed(*traffic)[1] == (340, 330)


def test_traffic_that_is_repeated_after_a_flush_reuses_only_its_own_turns():
    first, second = (RULES, QUESTION), (RULES, QUESTION, ANSWER, (5, 10))
    traffic = (
        sent(0, *first, prompt=150),
        sent(1, *second, prompt=200, cached=150),
        sent(2, *first, prompt=150, after_wipe=True),
        sent(3, *second, prompt=200, **LOST),
    )
    assert replayed(*traffic)[2:] == [(150, 0), (200, 150)]


def test_a_key_without_skills_reuses_nothing_and_a_missing_count_is_estimated():
    traffic = (
        sent(0, RULES, prompt=400, hashes=b""),
        sent(1, RULES, prompt=400, hashes=b""),
        sent(2, DIGITS, prompt=None, cached=None, **LOST),
    )
    assert replayed(*traffic) == [(400, 0), (400, 0), (100, 0)]


def test_the_engines_speed_is_found_from_their_durations():
    def timed(at, prompt, reply):
        seconds = 5 * PER_STEP * reply + 40 * prefill_seconds(prompt, 0)
        return sent(at, RULES, prompt=prompt, reply=reply, ended_at=at + seconds)

    traffic = [timed(100 * n, 100 + 90 * n, 1 + 7 * n % 20) for n in range(12)]
    assert fit_slowness(traffic) == pytest.approx((5, 40), rel=0.25)
    assert fit_slowness(traffic[:3]) is None
