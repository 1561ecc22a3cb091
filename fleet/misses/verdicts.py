"""Joins verdicts to usage records on their way into SQL, whichever of the two came first."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import msgspec
from django.db import transaction

from bus.grant import is_internal
from bus.link import Link
from bus.misses import Verdict
from bus.topics import VERDICTS
from bus.usage import UsageRecord
from fleet.clients.bus import on_bus
from fleet.misses.causes import count_misses
from fleet.models import RequestRecord, UsageSettings
from gateway.dialects.dialect import EMBEDDINGS, RERANK

RECORD_WAITS_SECONDS = 3.0
VERDICT_WAITS_SECONDS = 60.0
_IDS_PER_QUERY = 500
_FIELDS = ("miss_reason", "miss_cause", "lost_tokens", "diagnosis")

Entry = tuple[bytes, list[UsageRecord]]


class Verdicts:
    """The verdicts that are waiting in Redis."""

    def __init__(self) -> None:
        self._entries = on_bus(lambda link: link.oldest(VERDICTS, VERDICTS.max_entries))
        # After the observer restarts, a request may have two verdicts. The first is better.
        self._unused = {
            each.request_id: each for _, batch in reversed(self._entries) for each in batch
        }

    def ready(self, entries: Sequence[Entry]) -> list[Entry]:
        """The leading usage entries whose verdicts have arrived or are no longer awaited."""
        now = time.time()

        def waits(record: UsageRecord) -> bool:
            age = now - record.at - record.duration_ms / 1000
            awaited = _expects_verdict(record) and record.request_id not in self._unused
            return awaited and abs(age) < RECORD_WAITS_SECONDS

        return list(takewhile(lambda entry: not any(map(waits, entry[1])), entries))

    def fields(self, record: UsageRecord) -> dict[str, object]:
        if verdict := self._unused.pop(record.request_id, None):
            return _fields(verdict)
        return {"miss_reason": "unknown"} if _expects_verdict(record) else {}

    def finish(self) -> None:
        """Adds late verdicts to stored records, and deletes used or expired ones from Redis."""
        ids = list(self._unused)
        for first in range(0, len(ids), _IDS_PER_QUERY):
            self._store_late(ids[first : first + _IDS_PER_QUERY])
        oldest = time.time() - VERDICT_WAITS_SECONDS
        done = [
            entry_id
            for entry_id, batch in self._entries
            if not any(each.request_id in self._unused and each.at > oldest for each in batch)
        ]
        if done:
            on_bus(partial(Link.delete, stream=VERDICTS, entry_ids=done))

    def _store_late(self, ids: list[str]) -> None:
        stored = RequestRecord.objects.filter(request_id__in=ids)
        found = dict(stored.values_list("request_id", "diagnosis"))
        verdicts = {request_id: self._unused.pop(request_id) for request_id in found}
        if None not in found.values():
            return
        with transaction.atomic():
            UsageSettings.locked()
            records = list(stored.filter(request_id__in=verdicts, diagnosis__isnull=True))
            for record in records:
                vars(record).update(_fields(verdicts[record.request_id]))
            RequestRecord.objects.bulk_update(records, _FIELDS, batch_size=100)
            count_misses(records)


def _expects_verdict(record: UsageRecord) -> bool:
    generated = record.ttft_ms is not None and record.api not in (EMBEDDINGS, RERANK)
    return generated and not is_internal(record.request_id)


def _fields(verdict: Verdict) -> dict[str, object]:
    diagnosis = msgspec.to_builtins(verdict.diagnosis)
    values = verdict.reason, verdict.cause, verdict.lost_tokens, diagnosis
    return dict(zip(_FIELDS, values, strict=True))
