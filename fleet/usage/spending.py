"""Keeps the daily spending of keys and tenants in SQL, and publishes it to the gateways."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from django.db import Error as DatabaseError
from django.db import connection
from django.db.models import Sum

from bus.link import BusError, Link
from bus.spending import (
    DayTotal,
    Period,
    StoredSpending,
    day_of,
    days_of,
    tenant_account,
)
from bus.topics import STORED_SPENDING
from fleet.db.thread import SqlThread
from fleet.models import DevKey, RequestRecord, Spending, Tenant

KEPT_DAYS = 62

_CHECK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60.0
_LONG_PERIODS: tuple[Period, ...] = ("week", "month")
_TABLE = Spending._meta.db_table
_ADD = (
    f"INSERT INTO {_TABLE} (account, day, gateway, amount) VALUES (%s, %s, %s, %s) "
    f"ON CONFLICT (account, day, gateway) DO UPDATE SET amount = {_TABLE}.amount + excluded.amount"
)

log = logging.getLogger(__name__)


def add_spending(records: Iterable[RequestRecord]) -> None:
    """Call it in the transaction that first stores the records."""
    amounts: Counter[tuple[int, int, str]] = Counter()
    for record in records:
        if record.cost:
            for account in record.dev_key, record.tenant_account:
                amounts[account, day_of(record.at.timestamp()), record.gateway] += record.cost
    if amounts:
        with connection.cursor() as cursor:
            cursor.executemany(_ADD, [(*source, amount) for source, amount in amounts.items()])


@contextmanager
def kept_through_restore() -> Iterator[None]:
    """Keeps the later spending of the keys and tenants that a backup also has."""
    before, identities = _amounts(), _identities()
    yield
    restored, same = _amounts(), {account for account, _ in identities & _identities()}
    Spending.objects.bulk_create(
        (
            Spending(account=account, day=day, gateway=gateway, amount=amount)
            for (account, day, gateway), amount in before.items()
            if account in same and amount > restored.get((account, day, gateway), 0)
        ),
        batch_size=500,
        update_conflicts=True,
        update_fields=["amount"],
        unique_fields=["account", "day", "gateway"],
    )


def _amounts() -> dict[tuple[int, int, str], int]:
    rows = Spending.objects.values_list("account", "day", "gateway", "amount")
    return {(account, day, gateway): amount for account, day, gateway, amount in rows}


def _identities() -> set[tuple[int, object]]:
    """Each account with what tells its holder from one that has the same id in another fleet."""
    keys = DevKey.objects.values_list("id", "created_at")
    tenants = Tenant.objects.values_list("id", "namespace")
    return {*keys, *((tenant_account(pk), namespace) for pk, namespace in tenants)}


def stored_spending(now: float) -> StoredSpending:
    first_day = day_of(now) - 1  # a request that began yesterday may still be running
    earlier = {}
    for period in _LONG_PERIODS:
        start = days_of(period, first_day - 1).start
        rows = Spending.objects.filter(day__gte=start, day__lt=first_day)
        earlier[period] = dict(rows.values_list("account").annotate(Sum("amount")))
    recent = Spending.objects.filter(day__gte=first_day).values_list(*DayTotal._fields)
    return StoredSpending(first_day, earlier, [DayTotal(*row) for row in recent])


async def publish_forever(link: Link) -> None:
    """Gateways learn of new spending from each other, so this only has to serve those that start.

    It publishes often at first, since an outage leaves records that are yet to be stored.
    """
    sql_thread = SqlThread("spending")
    entry_id, published, pause, due_at = b"", None, _CHECK_SECONDS, 0.0
    try:
        while True:
            try:
                if not await link.has_entry(STORED_SPENDING, entry_id):
                    published, pause, due_at = None, _CHECK_SECONDS, 0.0
                if time.monotonic() >= due_at:
                    stored = await sql_thread.call(stored_spending, time.time())
                    if stored != published:
                        entry_id, published = await link.publish(STORED_SPENDING, [stored]), stored
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                    due_at = time.monotonic() + pause
            except (BusError, DatabaseError) as error:
                log.debug("Stored spending is not published yet: %s", error)
            await asyncio.sleep(_CHECK_SECONDS)
    finally:
        sql_thread.close()
