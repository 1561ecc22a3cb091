"""The health state machine, on a clock that the test moves."""

import pytest

from gateway.endpoints.health import Health, State, Work

STREAM = Work(requests=1, prefill_tokens=500)
PLAIN = Work(requests=1, all_streams=False)


class Endpoint:
    """An endpoint that answers its health check, but no canary."""

    def __init__(self):
        self.now = 0.0
        self.health = Health(lambda: self.now)
        self.canaries = 0

    def run(self, seconds, work, counter=None):
        for _ in range(seconds):
            self.now += 1
            if counter:
                self.health.counted(counter(self.now))
            self.health.tick(work)
            if self.health.wants_canary():
                self.canaries += 1
                self.health.canary_unanswered()
        return self.health.state


@pytest.fixture
def endpoint():
    return Endpoint()


def test_a_plain_reply_of_280_seconds_is_no_hang(endpoint):
    assert endpoint.run(280, PLAIN) is State.DEGRADED
    assert endpoint.health.up
    assert not endpoint.health.has_lost(280)
    assert endpoint.canaries <= 10
    endpoint.health.succeeded(streamed=False)
    assert endpoint.run(1, Work()) is State.HEALTHY


def test_a_rising_counter_is_progress_and_needs_no_canary(endpoint):
    assert endpoint.run(2000, PLAIN, counter=lambda now: now) is State.HEALTHY
    assert endpoint.canaries == 0


def test_a_counter_that_stops_shows_that_requests_are_lost(endpoint):
    endpoint.run(3, PLAIN, counter=lambda now: now)
    assert endpoint.run(59, PLAIN, counter=lambda now: 3) is State.DEGRADED
    assert endpoint.run(3, PLAIN, counter=lambda now: 3) is State.STALLED
    assert endpoint.health.has_lost(62)
    assert not endpoint.health.has_lost(5)


@pytest.mark.parametrize("counter", [None, lambda now: 0])
def test_without_a_counter_that_moves_no_request_is_known_lost(endpoint, counter):
    assert endpoint.run(69, STREAM, counter) is State.DEGRADED  # its prefill may take 10 s
    assert endpoint.run(1000, STREAM, counter) is State.STALLED
    assert not endpoint.health.has_lost(1000)


def test_silence_goes_on_counting_after_the_client_gives_up(endpoint):
    endpoint.run(2, STREAM)
    endpoint.health.abandoned()
    assert endpoint.run(70, Work()) is State.STALLED
    endpoint.health.canary_answered()
    assert endpoint.run(1, Work()) is State.HEALTHY


def test_an_idle_endpoint_is_left_alone(endpoint):
    assert (endpoint.run(1000, Work()), endpoint.canaries) == (State.HEALTHY, 0)


def test_each_ejection_for_broken_streams_lasts_twice_as_long(endpoint):
    health = endpoint.health
    for _ in range(2):
        health.broke_stream("reset")
    for seconds in (1, 2, 4, 8, 16, 32, 60, 60):
        health.broke_stream("reset")
        endpoint.now += seconds - 0.5
        assert (health.state, health.wants_canary()) == (State.EJECTED, False)
        endpoint.now += 0.5
        assert health.wants_canary()
        health.canary_answered()
        assert health.up
    health.succeeded(streamed=True)
    health.broke_stream("reset")
    assert health.up
