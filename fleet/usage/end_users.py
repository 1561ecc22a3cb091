"""End users in usage: how many get sums of their own, and keeping only their hashes."""

import time
from collections import defaultdict
from collections.abc import Iterable

from django.db import connection, transaction
from django.db.models import QuerySet

from bus.end_users import HASH_PATTERN, hashed_end_user
from fleet.clients.bus import fleet_secret
from fleet.models import RequestRecord, Rollup, UsageSettings
from fleet.usage.retention import WRITERS_GAP_SECONDS
from fleet.usage.rollups import add_to_slots
from fleet.usage.totals import COLUMNS, Totals
from fleet.usage.windows import END_USER, NO_END_USER, OTHER_END_USERS, WINDOWS

_ROWS_AT_ONCE = 1000
_BUDGET_SECONDS = 10


def as_stored(name: str) -> str:
    """What a filter must look for, to find the end user of this name or hash."""
    is_hashed = name != OTHER_END_USERS and UsageSettings.current().hash_end_users
    return hashed_end_user(fleet_secret(), name) if is_hashed else name


def hash_names(records: Iterable[RequestRecord]) -> None:
    secret = fleet_secret()
    for record in records:
        record.end_user = record.end_user and hashed_end_user(secret, record.end_user)


def hash_stored_names() -> None:
    """Hashes the names from before `hash_end_users` was set. The next run continues."""
    settings, deadline = UsageSettings.current(), time.monotonic() + _BUDGET_SECONDS
    if not settings.hash_end_users or settings.is_all_hashed:
        return
    last_pk = 0
    while time.monotonic() < deadline:
        plain = RequestRecord.objects.filter(pk__gt=last_pk, end_user__isnull=False)
        plain = plain.exclude(end_user__regex=HASH_PATTERN).order_by("pk").only("end_user")
        records, rollups = list(plain[:_ROWS_AT_ONCE]), list(_plain_rollups()[:_ROWS_AT_ONCE])
        if not (records or rollups or _erase_old_pages()):
            return
        with transaction.atomic():
            if not UsageSettings.locked().hash_end_users:
                return
            if not (records or rollups):
                UsageSettings.objects.update(is_all_hashed=True)
                return
            hash_names(records)
            RequestRecord.objects.bulk_update(records, ["end_user"], batch_size=200)
            _hash_rollups(Rollup.objects.filter(pk__in=rollups))
        last_pk = records[-1].pk if records else last_pk
        time.sleep(WRITERS_GAP_SECONDS)


def _erase_old_pages() -> bool:
    """SQLite keeps replaced text in its file and its log until this. False if a reader held on."""
    if connection.vendor != "sqlite":
        return True
    with connection.cursor() as cursor:
        is_blocked, _, _ = cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_blocked


def _plain_rollups() -> QuerySet[Rollup, int]:
    steps = [window.step for window in WINDOWS.values()]  # for the index
    rollups = Rollup.objects.filter(step__in=steps, dimension=END_USER)
    plain = rollups.exclude(member__in=[NO_END_USER, OTHER_END_USERS]).exclude(
        member__regex=HASH_PATTERN
    )
    return plain.values_list("pk", flat=True)


def _hash_rollups(rollups: QuerySet[Rollup]) -> None:
    """The hash may already have sums of its own."""
    slots: dict[tuple[str | int, ...], Totals] = defaultdict(Totals)
    for row in rollups.values("step", "start", "member", *COLUMNS):
        member = hashed_end_user(fleet_secret(), row["member"])
        slots[row["step"], END_USER, row["start"], member].add_row(row)
    rollups.delete()
    add_to_slots(slots)
