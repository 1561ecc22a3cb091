"""Usage as CSV, read and sent a batch at a time."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from operator import attrgetter

from asgiref.sync import sync_to_async
from django.db.models import Q

from bus.grant import COMPARISON_PREFIX
from bus.money import plain, to_nanos
from fleet.models import RequestRecord
from fleet.usage.figures import Figures
from fleet.usage.reports import Report, names_of
from fleet.usage.request_log import url_of
from fleet.usage.totals import Totals
from fleet.usage.windows import FLEET, Scope

Row = Iterable[object]

_REQUESTS_AT_ONCE = 500
_MEMBERS_AT_ONCE = 10
# Where a formula could start: also after ; or a tab, where some spreadsheets split, and with full-
# width signs.
_BEFORE_A_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
# A new column goes last, so that no other moves.
_REQUEST_COLUMNS = (
    *("request_id", "at", "dev_key", "tenant", "api", "model", "model_alias", "destination"),
    *("endpoint", "status", "stream", "prompt_tokens", "cached_tokens", "completion_tokens"),
    *("ttft_ms", "duration_ms", "user_agent", "miss_reason", "miss_cause", "lost_tokens"),
    *("queue_ms", "error_code", "error_detail", "replica", "tokens_estimated", "count"),
    "dev_key_name",
)
_MONEY_COLUMNS = ("cost", "saved")  # these follow, and are written with every digit
_CLIENT_COLUMNS = ("end_user", "client_request_id")


def usage_rows(report: Report, dimension: str) -> Iterator[list[Row]]:
    """CSV rows: one for each member and each time step in which it had requests."""
    yield [["start", dimension, "name", *_flat(report.figures(Totals(), dimension))]]
    members = report.ranking(dimension)
    for first in range(0, len(members), _MEMBERS_AT_ONCE):
        some = members[first : first + _MEMBERS_AT_ONCE]
        yield [
            [start, each.member, each.name, *_flat(each.figures).values()]
            for start, each in report.members_by_step(dimension, some)
        ]


def request_rows(report: Report, scope: Scope) -> Iterator[list[Row]]:
    """CSV rows of requests, oldest first. One query per batch, so no cursor stays open."""
    yield [_REQUEST_COLUMNS + _MONEY_COLUMNS + _CLIENT_COLUMNS]
    records = report.visible.rows(RequestRecord.objects.filter(at__lte=datetime.now(UTC)))
    records = records.exclude(request_id__startswith=COMPARISON_PREFIX)  # as in the usage figures
    if scope.dimension == "endpoint" and url_of(scope.member):
        records = records.filter(replica=scope.member)
    elif scope != FLEET:
        records = records.filter(**{scope.dimension: scope.member})
    ordered = records.order_by("at", "id").defer("diagnosis")
    rest = Q(at__gte=report.since)
    while batch := list(ordered.filter(rest)[:_REQUESTS_AT_ONCE]):
        key_names = names_of("dev_key", {str(record.dev_key) for record in batch})
        for record in batch:
            vars(record)["dev_key_name"] = key_names[str(record.dev_key)]
        yield list(map(_request_row, batch))
        rest = Q(at__gte=batch[-1].at) & ~Q(at=batch[-1].at, id__lte=batch[-1].id)


async def as_csv(batches: Iterator[list[Row]]) -> AsyncIterator[str]:
    """Streams CSV. Under ASGI, Django would buffer a synchronous iterator whole."""
    lines = (_lines(batch) for batch in batches)
    next_lines = sync_to_async(lambda: next(lines, None))
    yield "\ufeff"  # without it, Excel does not read UTF-8
    while (text := await next_lines()) is not None:
        yield text


def _request_row(record: RequestRecord) -> Row:
    cost = None if record.cost is None else plain(record.cost)
    client = attrgetter(*_CLIENT_COLUMNS)(record)
    return *attrgetter(*_REQUEST_COLUMNS)(record), cost, plain(record.saved), *client


def _flat(figures: Figures) -> dict[str, object]:
    columns = asdict(figures)
    times, estimates = columns.pop("ttft_ms"), columns.pop("estimates")
    money = {name: plain(to_nanos(columns.pop(name))) for name in _MONEY_COLUMNS}
    return (
        columns
        | {f"ttft_ms_{name}": value for name, value in times.items()}
        | {f"estimated_{name}": value for name, value in estimates.items()}
        | money
    )


def _lines(rows: list[Row]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    match value:
        case str():
            return _BEFORE_A_FORMULA.sub("'", value)
        case datetime():
            return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        case float():
            return round(value, 6)
    return value
