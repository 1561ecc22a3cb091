"""When an engine that has failed may be started again."""

from dataclasses import dataclass
from math import inf

from workers.process.children import restart_delay

STABLE_SECONDS = 60.0  # a run this long resets the backoff
RETRY_SECONDS = 60.0  # a wrong model name or a lack of memory needs time to fix
RETRY_ON_REQUEST_SECONDS = 5.0  # doubled after each failure


@dataclass(frozen=True)
class Backoff:
    failures: int = 0
    retry_at: float = -inf
    retry_on_request_at: float = -inf  # from then on, a request for a sleeping model starts it

    def after_refusal(self, now: float) -> "Backoff":
        """The engine has said that it cannot start."""
        pause = min(RETRY_ON_REQUEST_SECONDS * 2 ** min(self.failures, 8), RETRY_SECONDS)
        return Backoff(self.failures + 1, now + RETRY_SECONDS, now + pause)

    def after_crash(self, now: float, ran_seconds: float) -> "Backoff":
        failures = self.failures + 1 if ran_seconds < STABLE_SECONDS else 1
        retry_at = now + restart_delay(failures)
        return Backoff(failures, retry_at, retry_at)
