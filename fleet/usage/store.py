"""Moves the gateways' usage records from Redis into SQL, each exactly once."""

import logging
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import msgspec
from django.db import DataError, IntegrityError, transaction

from bus.grant import is_internal
from bus.link import Link
from bus.topics import USAGE, USAGE_REFUSED, USAGE_SET_ASIDE
from bus.usage import UsageRecord, cleaned
from fleet.clients.bus import on_bus
from fleet.misses.causes import count_misses
from fleet.misses.verdicts import Verdicts
from fleet.models import RequestRecord, UsageSettings
from fleet.usage.end_users import hash_names
from fleet.usage.retention import WRITERS_GAP_SECONDS
from fleet.usage.rollups import roll_up
from fleet.usage.spending import add_spending

_ENTRIES_AT_ONCE = 200
_RECORDS_PER_TRANSACTION = 1000
_YEAR_9000 = 221_845_392_000
_REFUSALS = (DataError, IntegrityError, ValueError, OverflowError)  # a bad record, not an outage

log = logging.getLogger(__name__)


def store_waiting_usage() -> None:
    while True:
        entries = on_bus(lambda link: link.oldest(USAGE, _ENTRIES_AT_ONCE))
        verdicts = Verdicts()
        entries = verdicts.ready(entries)
        classified = [(each, verdicts.fields(each)) for _, records in entries for each in records]
        for first in range(0, len(classified), _RECORDS_PER_TRANSACTION):
            if first:
                time.sleep(WRITERS_GAP_SECONDS)
            _store_or_set_aside(classified[first : first + _RECORDS_PER_TRANSACTION])
        # Deleting is the acknowledgement. A crash before it repeats the write, which is ignored.
        if stored := [entry_id for entry_id, _ in entries]:
            on_bus(partial(Link.delete, stream=USAGE, entry_ids=stored))
        if len(entries) < _ENTRIES_AT_ONCE:
            verdicts.finish()
            return


def store(rows: Sequence[RequestRecord]) -> None:
    """Writes the records that are new, and adds them to the rollups: both, or neither."""
    by_id = {row.request_id: row for row in rows}
    with transaction.atomic():
        settings = UsageSettings.locked()  # or two tasks could both find a record new
        if settings.hash_end_users:
            hash_names(rows)  # a gateway may not have had that setting yet
        stored = RequestRecord.objects.filter(request_id__in=by_id)
        known = set(stored.values_list("request_id", flat=True))
        new = [row for request_id, row in by_id.items() if request_id not in known]
        RequestRecord.objects.bulk_create(new, batch_size=500)
        counted = [row for row in new if not is_internal(row.request_id)]
        roll_up(counted, time.time())
        add_spending(counted)
        count_misses(counted)


def _store_or_set_aside(classified: Sequence[tuple[UsageRecord, dict[str, object]]]) -> None:
    """Stores records. If SQL refuses one, finds it by bisection and sets it aside."""
    try:
        store([_row(record, verdict) for record, verdict in classified])
    except _REFUSALS as error:
        if half := len(classified) // 2:
            _store_or_set_aside(classified[:half])
            _store_or_set_aside(classified[half:])
            return
        record = classified[0][0]
        shown = msgspec.structs.replace(record, end_user=None)
        log.error("Set aside in %s, as SQL refuses it: %r: %s", USAGE_REFUSED.key, shown, error)
        on_bus(lambda link: link.publish(USAGE_REFUSED, [record]))
        on_bus(lambda link: link.count(USAGE_SET_ASIDE))


def _row(record: UsageRecord, verdict: dict[str, object]) -> RequestRecord:
    fields = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in msgspec.structs.asdict(cleaned(record)).items()
    }
    at = record.at if 0 <= record.at < _YEAR_9000 else 0
    del fields["tenant_account"], fields["gateway"]
    row = RequestRecord(**fields | verdict | {"at": datetime.fromtimestamp(at, UTC)})
    row.tenant_account, row.gateway = record.tenant_account, record.gateway
    return row
