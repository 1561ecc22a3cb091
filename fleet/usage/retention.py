"""Deletes usage records and rollups that are past their retention period."""

import time
from datetime import UTC, datetime
from typing import Any

from django.db.models import QuerySet

from bus.spending import day_of
from fleet.models import MissTally, PrefillFit, RequestRecord, Rollup, Spending, UsageSettings
from fleet.usage.spending import KEPT_DAYS
from fleet.usage.windows import DAY, DIMENSIONS, END_USER, FLEET, WINDOWS

WRITERS_GAP_SECONDS = 0.1  # a pause for other writers, which SQLite does not queue

_ROWS_AT_ONCE = 2000  # so that no other writer waits long
_BUDGET_SECONDS = 10


def prune(now: float) -> None:
    """Deletes expired rows for up to _BUDGET_SECONDS. The next run continues."""
    deadline = time.monotonic() + _BUDGET_SECONDS
    for rows in _expired(now):
        while _delete_some(rows) >= _ROWS_AT_ONCE and time.monotonic() < deadline:
            time.sleep(WRITERS_GAP_SECONDS)


def _expired(now: float) -> list[QuerySet[Any]]:
    oldest = datetime.fromtimestamp(now - UsageSettings.current().retention_days * DAY, UTC)
    rollups = Rollup.objects.filter(dimension__in=[FLEET.dimension, *DIMENSIONS])  # for its index
    return [
        *(rollups.filter(step=each.step, start__lt=now - each.kept) for each in WINDOWS.values()),
        # A name is personal data, so its sums last no longer than its requests.
        *(
            rollups.filter(
                step=each.step, dimension=END_USER, start__lt=oldest.timestamp() - each.step
            )
            for each in WINDOWS.values()
        ),
        PrefillFit.objects.filter(updated_at__lt=oldest),
        MissTally.objects.filter(hour__lt=oldest),
        Spending.objects.filter(day__lt=day_of(now) - KEPT_DAYS),
        RequestRecord.objects.filter(at__lt=oldest),
    ]


def _delete_some(rows: QuerySet[Any]) -> int:
    some = list(rows.values_list("pk", flat=True)[:_ROWS_AT_ONCE])
    if some:
        rows.model.objects.filter(pk__in=some).delete()
    return len(some)
