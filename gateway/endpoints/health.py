"""Whether an endpoint should be sent requests: a breaker, and a ramp after recovery."""

from enum import Enum

FAILURES_TO_OPEN = 3
RAMP_SECONDS = 10.0
RAMP_START = 4.0
HUNG = "it answers its health check but generates nothing"


class State(Enum):
    UP = "up"
    UNREACHABLE = "unreachable"  # until it answers its health check
    FAILING = "failing"  # this and the next: until it generates a token
    STALLED = "stalled"


class Health:
    def __init__(self) -> None:
        self.state = State.UP  # until shown otherwise, so that a new endpoint serves at once
        self.detail = ""
        self.refused_at: float | None = None  # when nothing listened; cleared by who tells of it
        self._failures = 0
        self._recovered_at = 0.0

    @property
    def up(self) -> bool:
        return self.state is State.UP

    def slow_start_factor(self, now: float) -> float:
        """How many times each running request counts, so that a cold engine fills slowly."""
        return max(1.0, RAMP_START * (1 - (now - self._recovered_at) / RAMP_SECONDS))

    def succeeded(self, now: float) -> None:
        if self.state is not State.UP:
            self.state, self.detail, self._recovered_at = State.UP, "", now
        self._failures = 0

    def failed(self, cause: str) -> None:
        """A request broke or got a 5xx. What the client did wrong is no failure."""
        self._failures += 1
        if self._failures >= FAILURES_TO_OPEN and self.up:
            self.down(State.FAILING, f"{self._failures} requests in a row failed: {cause}")

    def refused(self, now: float) -> None:
        self.refused_at = now
        self.down(State.UNREACHABLE, "connection refused")

    def down(self, state: State, detail: str) -> None:
        self.state, self.detail = state, detail
