"""Bounds the memory that waiting requests take."""

from collections import Counter

from gateway.errors import ApiError

MAX_QUEUED_BYTES = 512 << 20
OVERHEAD_BYTES = 32 << 10  # of a request beside its body; this also bounds their number


class QueuedBytes:
    """A key may take half of what the other keys leave, so there is always some for a new one."""

    def __init__(self) -> None:
        self.total = 0
        self._by_key: Counter[int] = Counter()

    def take(self, key: int, body_bytes: int, retry_after: int) -> None:
        size = body_bytes + OVERHEAD_BYTES
        if self.total + self._by_key[key] + 2 * size > MAX_QUEUED_BYTES:
            message = "The engines are busy, and this key's share of the queue is full. Try later."
            raise ApiError(429, "queue_full", message, retry_after=retry_after)
        self.total += size
        self._by_key[key] += size

    def give_back(self, key: int, body_bytes: int) -> None:
        self.total -= body_bytes + OVERHEAD_BYTES
        self._by_key[key] -= body_bytes + OVERHEAD_BYTES
