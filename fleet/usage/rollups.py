"""Adds to the rollups of every window."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from django.db import connection

from fleet.models import RequestRecord, Rollup
from fleet.usage.prefill_cost import fit_prefill_costs
from fleet.usage.totals import COLUMNS, Totals
from fleet.usage.windows import (
    DAY,
    DIMENSIONS,
    END_USER,
    FLEET,
    NO_END_USER,
    OTHER_END_USERS,
    WINDOWS,
    Scope,
)

Additions = Mapping[tuple[Scope, float], Totals]  # by scope and time

MAX_END_USERS = 5000  # with sums of their own on one day. A client can name a new one each time

_SLOT = ("step", "dimension", "start", "member")
# Raw SQL, valid in SQLite and PostgreSQL. The ORM takes longer to build it than it takes to run.
_UPSERT = (
    f"INSERT INTO {Rollup._meta.db_table} ({', '.join(_SLOT + COLUMNS)}) "
    f"VALUES ({', '.join('%s' for _ in _SLOT + COLUMNS)}) ON CONFLICT ({', '.join(_SLOT)}) "
    f"DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in COLUMNS)}"
)


def roll_up(records: Sequence[RequestRecord], now: float) -> None:
    costs = fit_prefill_costs(records)
    additions: dict[tuple[Scope, float], Totals] = defaultdict(Totals)
    left_out = _end_users_past_the_limit(records)
    for record in records:
        at = WINDOWS["live"].start_of(record.at.timestamp())  # its step divides all the others
        members = {name: getattr(record, name) for name in DIMENSIONS}
        members["endpoint"] = record.endpoint_name
        is_left_out = (_day_of(record), record.end_user) in left_out
        members[END_USER] = OTHER_END_USERS if is_left_out else record.end_user or NO_END_USER
        for scope in FLEET, *(Scope(name, str(member)) for name, member in members.items()):
            additions[scope, at].count(record, costs.get(record.endpoint_name, 0.0))
    add_to_rollups(additions, now)


def _end_users_past_the_limit(records: Sequence[RequestRecord]) -> set[tuple[int, str]]:
    """Each with the day on which it finds no room."""
    names: dict[int, set[str]] = defaultdict(set)
    for record in records:
        if record.end_user:
            names[_day_of(record)].add(record.end_user)
    left_out: set[tuple[int, str]] = set()
    for day, given in names.items():
        rollups = Rollup.objects.filter(step=DAY, dimension=END_USER, start=day)
        new = given.difference(rollups.filter(member__in=given).values_list("member", flat=True))
        if new:
            taken = rollups.exclude(member__in=[NO_END_USER, OTHER_END_USERS]).count()
            left_out.update((day, name) for name in sorted(new)[max(0, MAX_END_USERS - taken) :])
    return left_out


def _day_of(record: RequestRecord) -> int:
    return WINDOWS["30d"].start_of(record.at.timestamp())


def add_to_rollups(additions: Additions, now: float) -> None:
    """Adds totals to the stored rollups. Hold the usage lock: this reads and then writes."""
    slots: dict[tuple[str | int, ...], Totals] = defaultdict(Totals)
    for (scope, at), totals in additions.items():
        for window in WINDOWS.values():
            start = window.start_of(at)
            if start >= now - window.kept:
                slots[window.step, scope.dimension, start, scope.member].add(totals)
    add_to_slots(slots)


def add_to_slots(slots: Mapping[tuple[str | int, ...], Totals]) -> None:
    """`slots` are by step, dimension, start and member."""
    if not slots:
        return
    nearby = {f"{name}__in": {slot[place] for slot in slots} for place, name in enumerate(_SLOT)}
    for row in Rollup.objects.filter(**nearby).values(*_SLOT, *COLUMNS):
        slot = tuple(row[name] for name in _SLOT)
        if slot in slots:
            slots[slot].add_row(row)
    with connection.cursor() as cursor:
        cursor.executemany(_UPSERT, [(*slot, *totals.as_row()) for slot, totals in slots.items()])
