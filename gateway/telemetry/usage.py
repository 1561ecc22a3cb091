"""Keeps usage records until control has stored them."""

import asyncio
import logging
from collections import deque
from typing import Any

from bus.link import Link, entry_order
from bus.topics import USAGE
from bus.usage import UsageRecord, cleaned

MAX_RECORDS = 100_000
BATCH_RECORDS = 100
BATCHES_AT_ONCE = 50
# With this many entries waiting, records stay here. The stream's own cap would drop them unseen.
FULL_STREAM_ENTRIES = USAGE.max_entries // 5
RECEIPT_SECONDS = 24 * 3600

Batch = list[UsageRecord]

log = logging.getLogger(__name__)


class UsageBuffer:
    """Control acknowledges an entry by deleting it, oldest first.

    A Redis that came back empty looks the same, so each delivery leaves a numbered receipt.
    If the last one is not there, all that is kept is sent again.
    """

    def __init__(self, gateway: str, max_records: int = MAX_RECORDS) -> None:
        self.kept = 0
        self.dropped = 0
        self.needs_publish = asyncio.Event()  # there are records to send, and room for them
        self._max_records = max_records
        self._unsent: deque[Batch] = deque()
        self._sent: deque[tuple[tuple[int, ...], Batch]] = deque()  # each with its entry's id
        self._only_in_redis = 0  # records that were sent, then made room for newer ones
        self._stream_is_full = False
        self._receipt_key = f"{USAGE.key}:receipt:{gateway}"
        self._receipt = 0

    def add(self, record: UsageRecord) -> None:
        if not self._unsent or len(self._unsent[-1]) >= BATCH_RECORDS:
            self._unsent.append([])
        self._unsent[-1].append(record)
        self.kept += 1
        if self.kept > self._max_records:
            self._evict_oldest()
        if not self._stream_is_full:
            self.needs_publish.set()

    async def deliver(self, link: Link) -> None:
        """Sends what is new, and forgets what control has stored. Raises BusError."""
        self.needs_publish.clear()
        if not self.kept:
            return
        count = 0 if self._stream_is_full else min(len(self._unsent), BATCHES_AT_ONCE)
        batches = [self._unsent.popleft() for _ in range(count)]
        try:
            async with link.redis.pipeline() as together:
                together.set(self._receipt_key, self._receipt + 1, ex=RECEIPT_SECONDS, get=True)
                for batch in batches:
                    together.xadd(USAGE.key, _entry(link, batch), maxlen=USAGE.max_entries)
                together.xrange(USAGE.key, count=1)
                together.xlen(USAGE.key)
                receipt, *entry_ids, first, waiting = await together.execute()
        except BaseException:
            self._unsent.extendleft(reversed(batches))
            raise
        if receipt != b"%d" % self._receipt:
            self._requeue_sent()
        self._receipt += 1
        while self._sent and not (first and entry_order(first[0][0]) <= self._sent[0][0]):
            self.kept -= len(self._sent.popleft()[1])
            self._only_in_redis = 0  # those records were older than this batch
        self._sent.extend(zip(map(entry_order, entry_ids), batches, strict=True))
        self._stream_is_full = waiting >= FULL_STREAM_ENTRIES
        if self._unsent and not self._stream_is_full:
            self.needs_publish.set()

    async def deliver_all(self, link: Link) -> None:
        """At a stop, sends every record, since the stream has room for more than a full buffer."""
        await self.deliver(link)
        while self._unsent:
            self._stream_is_full = False
            await self.deliver(link)

    def _requeue_sent(self) -> None:
        while self._sent:
            self._unsent.appendleft(self._sent.pop()[1])
        if self._only_in_redis:
            self._drop(self._only_in_redis)
            self._only_in_redis = 0

    def _evict_oldest(self) -> None:
        if self._sent:
            oldest = self._sent.popleft()[1]
            self._only_in_redis += len(oldest)
        else:
            oldest = self._unsent.popleft()
            self._drop(len(oldest))
        self.kept -= len(oldest)

    def _drop(self, records: int) -> None:
        before, self.dropped = self.dropped, self.dropped + records
        if before.bit_length() < self.dropped.bit_length():
            log.warning("Dropped %d usage records so far: control is not storing.", self.dropped)


def _entry(link: Link, batch: Batch) -> Any:
    try:
        return link.entry(USAGE, batch)
    except (UnicodeEncodeError, OverflowError):  # one such record must not hold up the others
        return link.entry(USAGE, [cleaned(record) for record in batch])
