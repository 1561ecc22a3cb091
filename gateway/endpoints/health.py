"""Whether an endpoint should be sent requests, in the manner of Envoy's outlier detection.

Only a finished reply is a success. Progress, which is a token of any request or a rise in the
engine's own counter, tells a busy engine from a hung one. A doubt is settled by a canary: a
request of ours for one token. A cloud would charge for that, so its health is passive: clients'
requests alone decide, and an ejection ends by itself.
"""

import time
from collections.abc import Callable
from enum import Enum
from math import inf
from typing import NamedTuple

CONSECUTIVE_FAILURES = 3
BASE_EJECTION_SECONDS = 1.0
MAX_EJECTION_SECONDS = 60.0
PASSIVE_EJECTION_SECONDS = 10.0
SLOW_START_SECONDS = 10.0
SLOW_START_FACTOR = 4.0

SUSPECT_SECONDS = 4.0  # of silence, before a canary is sent
CANARY_INTERVAL = 1.0
BUSY_CANARY_INTERVAL = 30.0  # a canary takes a place in the batch, and may evict a prefix
STALL_SECONDS = 60.0  # of silence, beyond the time for the longest prefill
MAX_STALL_SECONDS = 600.0
SLOW_PREFILL_TOKENS_PER_SECOND = 50
COUNTER_LIFETIME_SECONDS = 10.0


class State(Enum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"  # silent, perhaps busy. It is up, but its healthy peers are preferred.
    STALLED = "stalled"  # silent for longer than its work can explain, until it makes progress
    EJECTED = "ejected"  # this and the next: until it finishes a reply
    UNAUTHORIZED = "unauthorized"
    UNREACHABLE = "unreachable"  # until it passes its health check


_SILENT = (State.DEGRADED, State.STALLED)
_FAILING = (State.EJECTED, State.UNAUTHORIZED)


class Work(NamedTuple):
    """The requests that an endpoint has not finished."""

    requests: int = 0
    all_streams: bool = True  # False: one of them may be running without showing us a token
    prefill_tokens: int = 0  # of the longest prompt that has no first token yet


class Health:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.state = State.HEALTHY  # until shown otherwise, so that a new endpoint serves at once
        self.detail = ""
        self.is_passive = False
        self.refused_at: float | None = None  # wall time when nothing listened, until reported
        self._clock = clock
        self._work = Work()
        self._failures = 0
        self._broken_streams = 0
        self._is_suspect = False
        self._has_progress = False
        self._owes_reply = False
        self._progress_at = clock()  # or when it last had no work
        self._recovered_at = self._canary_at = self._ejected_until = -inf
        self._counter: float | None = None
        self._counter_moves = False
        self._counter_read_at = -inf

    @property
    def up(self) -> bool:
        return self.state is State.HEALTHY or self.state is State.DEGRADED

    @property
    def silent_seconds(self) -> float:
        """For how long it has had work and shown no progress, as of the last `tick`."""
        return self._clock() - self._progress_at

    def slow_start_factor(self) -> float:
        """How many times each running request counts, so that a cold engine fills slowly."""
        elapsed = self._clock() - self._recovered_at
        return max(1.0, SLOW_START_FACTOR * (1 - elapsed / SLOW_START_SECONDS))

    def wants_canary(self) -> bool:
        now = self._clock()
        if self.is_passive or self.state is State.UNREACHABLE:
            return False
        if now - self._canary_at < CANARY_INTERVAL:
            return False
        if self.state in _FAILING:
            return now >= self._ejected_until
        if self._is_suspect:
            return True
        if self.up and self._work.requests and now - self._canary_at < BUSY_CANARY_INTERVAL:
            return False
        return self.silent_seconds >= SUSPECT_SECONDS

    def has_lost(self, waited_seconds: float) -> bool:
        """Whether the engine is known not to be working on a request that has waited this long."""
        is_known = self.state is State.UNREACHABLE or (
            self.state is State.STALLED and self._trusts_counter()
        )
        return is_known and min(waited_seconds, self.silent_seconds) > self._stall_seconds()

    def tick(self, work: Work) -> None:
        """Call it at least once a second."""
        self._work = work
        if self.is_passive and self.state is State.EJECTED and self._clock() >= self._ejected_until:
            self._recover()
        is_idle = not (work.requests or self._owes_reply or self.state in _SILENT)
        if self._has_progress or is_idle:
            self._progress_at, self._has_progress = self._clock(), False
            self._owes_reply = False
            if self.state in _SILENT:
                self._recover()
        elif self.state is State.DEGRADED and self.silent_seconds > self._stall_seconds():
            self._enter(State.STALLED, "it answers its health check but generates nothing")

    # What requests show

    def progressed(self) -> None:
        self._has_progress = True

    def succeeded(self, *, streamed: bool) -> None:
        self._failures, self._has_progress = 0, True
        if streamed:
            self._broken_streams = 0
        if self.state in _FAILING or (self.is_passive and not self.up):
            self._recover()

    def failed(self) -> None:
        """A 5xx, or no reply. One client's bad input can cause that, so a canary decides."""
        self._failures += 1
        if self._failures < CONSECUTIVE_FAILURES:
            return
        if not self.is_passive:
            self.suspect()
        elif self.up:
            self._ejected_until = self._clock() + PASSIVE_EJECTION_SECONDS
            self._enter(State.EJECTED, f"{self._failures} requests in a row failed")

    def key_refused(self) -> None:
        if self.is_passive:
            self._enter(State.UNAUTHORIZED, "it refuses the destination's api_key")
        else:
            self.suspect()

    def broke_stream(self, cause: str) -> None:
        """A canary's short stream may survive what breaks real ones, so these need no canary."""
        if not self.up:
            return
        self._broken_streams += 1
        repeats = self._broken_streams - CONSECUTIVE_FAILURES
        if repeats >= 0:
            seconds = min(BASE_EJECTION_SECONDS * 2 ** min(repeats, 16), MAX_EJECTION_SECONDS)
            self._ejected_until = self._clock() + seconds
            self._enter(State.EJECTED, f"{self._broken_streams} streams in a row broke: {cause}")

    def abandoned(self) -> None:
        """A request was given up before its first byte. The silence goes on counting."""
        self._owes_reply = True

    def suspect(self) -> None:
        self._is_suspect = True

    # What canaries show

    def canary_answered(self) -> None:
        self._canary_ended()
        if self._clock() >= self._ejected_until:
            self.succeeded(streamed=False)

    def canary_unanswered(self) -> None:
        self._canary_ended()
        if self.state is State.HEALTHY and self.silent_seconds >= SUSPECT_SECONDS:
            self._enter(State.DEGRADED, "it is too busy to start on a new request")

    def canary_failed(self, cause: str, *, unauthorized: bool = False) -> None:
        self._canary_ended()
        if self.state is not State.UNREACHABLE:
            self._enter(State.UNAUTHORIZED if unauthorized else State.EJECTED, cause)

    # What its pages show

    def counted(self, total: float) -> None:
        """The engine's own count of its work."""
        if self._counter is not None and total != self._counter:
            self._counter_moves = self._has_progress = True
        self._counter, self._counter_read_at = total, self._clock()

    def check_passed(self) -> None:
        if self.state is State.UNREACHABLE:
            self._recover()

    def key_accepted(self) -> None:
        """A cloud has listed its models, or has no list. Its next request settles the doubt."""
        if self.state is State.UNAUTHORIZED:
            self._recover()

    def check_failed(self, cause: str) -> None:
        self._enter(State.UNREACHABLE, f"its health check failed: {cause}")

    def refused(self, wall_time: float) -> None:
        """Nothing listens, so whatever answers next is a new process."""
        self.refused_at = wall_time
        self._failures = self._broken_streams = 0
        self._is_suspect = self._owes_reply = False
        self._enter(State.UNREACHABLE, "connection refused")

    def _stall_seconds(self) -> float:
        if not (self._work.all_streams or self._trusts_counter()):
            return MAX_STALL_SECONDS
        prefill_seconds = self._work.prefill_tokens / SLOW_PREFILL_TOKENS_PER_SECOND
        return min(STALL_SECONDS + prefill_seconds, MAX_STALL_SECONDS)

    def _trusts_counter(self) -> bool:
        """An engine with its statistics turned off may still publish a counter that never moves."""
        is_recent = self._clock() - self._counter_read_at < COUNTER_LIFETIME_SECONDS
        return self._counter_moves and is_recent

    def _canary_ended(self) -> None:
        self._canary_at, self._is_suspect, self._failures = self._clock(), False, 0

    def _recover(self) -> None:
        if not self.up:
            self._recovered_at = self._clock()
        self._enter(State.HEALTHY, "")

    def _enter(self, state: State, detail: str) -> None:
        self.state, self.detail = state, detail
