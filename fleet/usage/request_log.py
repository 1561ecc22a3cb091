"""Pages through the request log, newest first, in a time that does not grow with its size."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from fleet.access.visibility import EVERYTHING, Visible
from fleet.models import RequestRecord

# Each filter has an index. With several, SQL applies the first, and `_scan` the others.
FILTERS = (
    "client_request_id",
    "end_user",
    "error_code",
    "status",
    "miss_reason",
    "dev_key",
    "tenant",
    "model_alias",
    "endpoint",
    "replica",
)
MAX_SCANNED = 10_000
MAX_SCAN_SECONDS = 0.1  # rows that are not in memory cost a disk read each

_SCAN_BATCH = 100
_INDEXED_PAIR = ("dev_key", "miss_reason")
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class Cursor:
    """The page begins with what is older than this."""

    at: datetime
    pk: int = 0

    def __str__(self) -> str:
        return f"{(self.at - _EPOCH) // _MICROSECOND}-{self.pk}"

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        """Raises ValueError or OverflowError."""
        at, pk = text.split("-")
        return cls(_EPOCH + int(at) * _MICROSECOND, min(int(pk), 2**63 - 1))


@dataclass(frozen=True)
class LogPage:
    records: list[RequestRecord]
    next: Cursor | None  # a page may be short, or empty, and still have one


def read_log(
    filters: Mapping[str, Any], cursor: Cursor | None, limit: int, visible: Visible = EVERYTHING
) -> LogPage:
    names = [name for name in FILTERS if name in filters]
    indexed = _INDEXED_PAIR if all(name in names for name in _INDEXED_PAIR) else names[:1]
    if visible.member:  # the index of their keys is the one to use
        indexed = [name for name in names if name in _INDEXED_PAIR]
    rows = visible.rows(RequestRecord.objects.filter(**{name: filters[name] for name in indexed}))
    if cursor:
        rows = rows.filter(at__lte=cursor.at).exclude(at=cursor.at, pk__gte=cursor.pk)
    rows = rows.order_by("-at", "-pk")
    if rest := {name: filters[name] for name in names if name not in indexed}:
        return _scan(rows, rest, limit)
    records = list(rows[: limit + 1])
    return LogPage(records[:limit], _after(records[limit - 1]) if records[limit:] else None)


def replica_at(url: str) -> str | None:
    """The replica that last served a request at this URL."""
    records = RequestRecord.objects.filter(endpoint=url).order_by("-at")
    return records.values_list("replica", flat=True).first()


def url_of(replica: str) -> str | None:
    """Where the replica of this name last served a request."""
    records = RequestRecord.objects.filter(replica=replica).order_by("-at")
    return records.values_list("endpoint", flat=True).first()


def _scan(rows: QuerySet[RequestRecord], filters: Mapping[str, Any], limit: int) -> LogPage:
    """Filters a bounded number of rows. SQL could read millions to fill one page."""
    wanted, deadline = tuple(filters.values()), time.monotonic() + MAX_SCAN_SECONDS
    candidates = rows.values_list("pk", *filters)[:MAX_SCANNED].iterator(_SCAN_BATCH)
    matches: list[int] = []
    last = None
    for count, row in enumerate(candidates, 1):
        if row[1:] == wanted:
            matches.append(row[0])
        if len(matches) > limit:
            last = matches[limit - 1]
            break
        if count == MAX_SCANNED or (count % _SCAN_BATCH == 0 and time.monotonic() > deadline):
            last = row[0]
            break
    found = RequestRecord.objects.in_bulk([*matches[:limit], last])
    records = [found[pk] for pk in matches[:limit] if pk in found]
    return LogPage(records, _after(found[last]) if last in found else None)


def _after(record: RequestRecord) -> Cursor:
    return Cursor(record.at, record.pk)
