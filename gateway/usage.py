"""Keeps usage records until control has stored them."""

import logging
from collections import deque
from dataclasses import dataclass

from bus.link import Link
from bus.topics import USAGE
from bus.usage import UsageRecord

MAX_RECORDS = 100_000
BATCH_RECORDS = 500
RECEIPT_SECONDS = 24 * 3600

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Batch:
    records: list[UsageRecord]
    entry: tuple[int, ...] | None = None  # its id in the stream, once it is there


class UsageBuffer:
    """Control acknowledges an entry by deleting it, oldest first.

    A Redis that came back empty looks the same, so each delivery leaves a numbered receipt.
    If the last one is not there, all that is kept is sent again.
    """

    def __init__(self, gateway: str, max_records: int = MAX_RECORDS) -> None:
        self.kept = 0
        self.dropped = 0  # records that never reached Redis
        self._max_records = max_records
        self._batches: deque[_Batch] = deque()
        self._open: _Batch | None = None
        self._receipt_key = f"{USAGE.key}:receipt:{gateway}"
        self._receipt = 0

    def add(self, record: UsageRecord) -> None:
        if self._open is None or len(self._open.records) >= BATCH_RECORDS:
            self._open = _Batch([])
            self._batches.append(self._open)
        self._open.records.append(record)
        self.kept += 1
        if self.kept > self._max_records and (oldest := self._pop()).entry is None:
            self.dropped += len(oldest.records)
            log.warning("Dropped %d usage records so far: Redis is away.", self.dropped)

    async def deliver(self, link: Link) -> None:
        """Sends what is new, and lets go of what is stored. Raises BusError."""
        if not self._batches:
            return
        self._open = None
        if self._batches[0].entry is None:
            await self._renew_receipt(link)  # nothing is sent yet, so nothing can be lost
        for batch in [batch for batch in self._batches if batch.entry is None]:
            if batch is not self._open:
                batch.entry = _order(await link.publish(USAGE, batch.records))
        first = await link.redis.xrange(USAGE.key, count=1)
        if not await self._renew_receipt(link):
            for batch in self._batches:
                batch.entry = None
            return
        while self._batches and (entry := self._batches[0].entry):
            if first and entry >= _order(first[0][0]):
                break
            self._pop()

    async def _renew_receipt(self, link: Link) -> bool:
        """Whether Redis still had the one before."""
        expected, self._receipt = b"%d" % self._receipt, self._receipt + 1
        found = await link.redis.set(self._receipt_key, self._receipt, ex=RECEIPT_SECONDS, get=True)
        return bool(found == expected)

    def _pop(self) -> _Batch:
        batch = self._batches.popleft()
        self.kept -= len(batch.records)
        if batch is self._open:
            self._open = None
        return batch


def _order(entry_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split(b"-")))
