"""Bounds the records of refused requests, which a key can cause at any rate."""

from collections import Counter
from collections.abc import Callable

from msgspec import structs

from bus.usage import HUNG_UP, UsageRecord

KEPT_EACH_MINUTE = 20
FLUSH_SECONDS = 5.0
FLUSHES_EACH_MINUTE = 12

_Kind = tuple[int, str, str | None]  # a key, an alias and an error code


class RefusalSampler:
    """Passes on the first refusals of each kind. One record then stands for the later ones."""

    def __init__(self, keep: Callable[[UsageRecord], None]) -> None:
        self._keep = keep
        self._seen: Counter[_Kind] = Counter()
        self._merged: dict[_Kind, tuple[UsageRecord, int]] = {}
        self._flushes = 0

    def add(self, record: UsageRecord) -> None:
        """Takes any record."""
        if record.endpoint or record.queue_ms or record.status in (200, HUNG_UP):
            self._keep(record)
            return
        kind = record.dev_key, record.model_alias, record.error_code
        self._seen[kind] += 1
        if self._seen[kind] <= KEPT_EACH_MINUTE:
            self._keep(record)
        else:
            first, count = self._merged.get(kind, (record, 0))
            if first.end_user and first.end_user != record.end_user:
                first = structs.replace(first, end_user=None)  # it stands for several people
            self._merged[kind] = first, count + 1

    async def flush(self) -> None:
        """Call it every FLUSH_SECONDS, and at a stop."""
        for record, count in self._merged.values():
            self._keep(structs.replace(record, count=count))
        self._merged.clear()
        self._flushes += 1
        if self._flushes % FLUSHES_EACH_MINUTE == 0:
            self._seen.clear()
