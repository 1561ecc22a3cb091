"""Moves the gateways' usage records from Redis into SQL, each exactly once."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import msgspec
from django.db import transaction

from bus.link import Link
from bus.topics import USAGE
from bus.usage import UsageRecord
from fleet.bus_access import on_bus
from fleet.misses.causes import tally
from fleet.misses.verdicts import Verdicts
from fleet.models import RequestRecord, UsageSettings
from fleet.usage.retention import WRITERS_GAP_SECONDS
from fleet.usage.rollups import roll_up

_ENTRIES_AT_ONCE = 200
_RECORDS_A_TRANSACTION = 1000
_MAX_CHARACTERS = 300
_MAX_NUMBER = 2**40  # sums over millions of rows still fit 64 bits
_YEAR_9000 = 221_845_392_000


def store_waiting_usage() -> None:
    while True:
        entries = on_bus(lambda link: link.oldest(USAGE, _ENTRIES_AT_ONCE))
        verdicts = Verdicts()
        entries = verdicts.ready(entries)
        rows = [_row(each, verdicts.fields(each)) for _, records in entries for each in records]
        for first in range(0, len(rows), _RECORDS_A_TRANSACTION):
            if first:
                time.sleep(WRITERS_GAP_SECONDS)
            store(rows[first : first + _RECORDS_A_TRANSACTION])
        # Deleting is the acknowledgement. A crash before it repeats the write, which is ignored.
        if stored := [entry_id for entry_id, _ in entries]:
            on_bus(partial(Link.delete, stream=USAGE, entry_ids=stored))
        if len(entries) < _ENTRIES_AT_ONCE:
            verdicts.settle()
            return


def store(rows: Sequence[RequestRecord]) -> None:
    """Writes the records that are new, and adds them to the rollups: both, or neither."""
    by_id = {row.request_id: row for row in rows}
    with transaction.atomic():
        UsageSettings.locked()  # or two tasks could both find a record new
        stored = RequestRecord.objects.filter(request_id__in=by_id)
        known = set(stored.values_list("request_id", flat=True))
        new = [row for request_id, row in by_id.items() if request_id not in known]
        RequestRecord.objects.bulk_create(new, batch_size=500)
        roll_up(new, time.time())
        tally(new)


def _row(record: UsageRecord, verdict: dict[str, object]) -> RequestRecord:
    fields = {name: _storable(value) for name, value in msgspec.structs.asdict(record).items()}
    at = record.at if 0 <= record.at < _YEAR_9000 else 0
    return RequestRecord(**fields | verdict | {"at": datetime.fromtimestamp(at, UTC)})


def _storable(value: object) -> object:
    """Clients and engines choose these values, and one that SQL refused would block the rest."""
    match value:
        case str():
            return value[:_MAX_CHARACTERS].replace("\0", "").encode(errors="replace").decode()
        case float() if not math.isfinite(value):
            return None
        case int() if not isinstance(value, bool):
            return min(max(value, 0), _MAX_NUMBER)
    return value
