"""Estimate recent throughput, to choose between fetching a prefix and computing it."""

import math
import time

DECAY = 0.9  # the weight that earlier measurements keep at each new one
MIN_MEASURED_BYTES = 4 << 20  # less than this measures overhead, not a rate
TTL_SECONDS = 60.0  # estimates expire, so that a skipped source is tried again


class ThroughputEstimate:
    def __init__(self, min_amount: int = MIN_MEASURED_BYTES, ttl: float = TTL_SECONDS) -> None:
        self._min_amount = min_amount
        self._ttl = ttl
        # Amount, seconds and expiry, in one value so that threads see them together.
        self._recent = (0.0, 0.0, -math.inf)

    def record(self, amount: int, seconds: float) -> None:
        now, (done, spent, until) = time.monotonic(), self._recent
        weight = DECAY if now < until else 0.0
        self._recent = done * weight + amount, spent * weight + seconds, now + self._ttl

    def seconds(self, amount: int) -> float | None:
        """The estimated time for `amount`, or None until enough has been measured."""
        done, spent, until = self._recent
        if done < self._min_amount or time.monotonic() >= until:
            return None
        return amount * spent / done
