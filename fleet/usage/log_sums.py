"""Sums a member's requests in SQL, since a rollup by anything but key holds others' too."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.db.models import Case, F, Q, QuerySet, Sum, TextField, Value, When
from django.db.models.functions import Coalesce, Least, NullIf

from bus.grant import COMPARISON_PREFIX, WARM_UP_PREFIX
from bus.usage import HUNG_UP
from fleet.access.visibility import Visible
from fleet.models import RequestRecord
from fleet.usage.totals import COLUMNS, Totals

_REPORTED = Q(cached_tokens__isnull=False, prompt_tokens__gt=0)
_HIT = Q(prompt_tokens__lte=2 * F("cached_tokens"))
# What `Totals.count` adds up, except for times.
_SUMS = {
    "requests": Sum("count"),
    "failed": Sum("count", filter=Q(status__gte=400) & ~Q(status=HUNG_UP)),
    "hits": Sum(1, filter=_REPORTED & _HIT),
    "misses": Sum(1, filter=_REPORTED & ~_HIT),
    "unreported": Sum(1, filter=~_REPORTED & Q(status=200) & ~Q(endpoint="")),
    "reported_tokens": Sum("prompt_tokens", filter=_REPORTED),
    "cached_tokens": Sum(Least("cached_tokens", "prompt_tokens"), filter=_REPORTED),
    **{name: Sum(name) for name in ("prompt_tokens", "completion_tokens", "cost", "saved")},
}


def logged(visible: Visible, dimension: str, since: datetime) -> QuerySet[Any]:
    """The visible requests, each with its `member` of the dimension."""
    records = visible.rows(RequestRecord.objects.filter(at__gte=since))
    for internal in WARM_UP_PREFIX, COMPARISON_PREFIX:
        records = records.exclude(request_id__startswith=internal)
    names = (NullIf("replica", Value("")), "endpoint") if dimension == "endpoint" else (dimension,)
    # As an expression, a member is not looked up in its own index, among everyone's requests.
    return records.annotate(member=Coalesce(*names, Value(""), output_field=TextField()))


def as_rollups(records: QuerySet[Any], starts: range) -> Iterator[dict[str, Any]]:
    """Rows like those of `Rollup`, in the order of member and start."""
    later = (When(at__gte=datetime.fromtimestamp(at, UTC), then=at) for at in starts[:0:-1])
    groups = records.annotate(start=Case(*later, default=starts[0])).values("member", "start")
    sums = groups.annotate(**{f"sum_{name}": total for name, total in _SUMS.items()})
    empty = dict(zip(COLUMNS, Totals().as_row(), strict=True))
    for row in sums.order_by("member", "start"):
        yield empty | row | {name: int(row[f"sum_{name}"] or 0) for name in _SUMS}
