"""How fast some work has gone of late, to choose between fetching a prefix and computing it."""

import math
import time

FADE = 0.9  # what each measurement leaves of the weight of those before it
COPY_EVIDENCE_BYTES = 4 << 20  # less than this measures overhead, not a rate
COPY_MEMORY_SECONDS = 60.0  # a source that is skipped is not measured, so it gets another chance


class Pace:
    def __init__(
        self, evidence: int = COPY_EVIDENCE_BYTES, memory: float = COPY_MEMORY_SECONDS
    ) -> None:
        self._evidence = evidence
        self._memory = memory
        self._recent = (0.0, 0.0, -math.inf)  # amount, seconds, until when: one value, for threads

    def record(self, amount: int, seconds: float) -> None:
        now, (done, spent, until) = time.monotonic(), self._recent
        weight = FADE if now < until else 0.0
        self._recent = done * weight + amount, spent * weight + seconds, now + self._memory

    def seconds(self, amount: int) -> float | None:
        """None until there is evidence."""
        done, spent, until = self._recent
        if done < self._evidence or time.monotonic() >= until:
            return None
        return amount * spent / done
