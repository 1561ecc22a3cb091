"""Where keys and tenants stand against their budgets, by the requests that control has stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import get_args

from django.db.models import Sum

from bus.money import from_nanos
from bus.spending import DAY_SECONDS, Period, day_of, days_of, tenant_account
from fleet.models import DevKey, Spending, Tenant

_ACCOUNTS_AT_ONCE = 500


@dataclass(frozen=True)
class BudgetUse:
    """One key's or tenant's current period. Amounts are in the fleet's currency."""

    spent: float
    budget: float | None
    period: str
    since: datetime
    resets_at: datetime

    @property
    def share(self) -> float | None:
        """The part of the budget that is spent. From 1 on, requests are refused."""
        if self.budget is None:
            return None
        return self.spent / self.budget if self.budget else 1.0


def budget_uses(holders: Sequence[DevKey | Tenant], now: float) -> list[BudgetUse]:
    """One for each holder, in order, whether or not it has a budget."""
    days = {period: days_of(period, day_of(now)) for period in get_args(Period)}
    spent: dict[int, int] = {}
    for period in days:
        accounts = [_account(each) for each in holders if each.budget_period == period]
        spent |= _spent(accounts, days[period])
    return [
        BudgetUse(
            spent=from_nanos(spent.get(_account(holder), 0)),
            budget=holder.budget,
            period=holder.budget_period,
            since=_start(days[holder.budget_period].start),
            resets_at=_start(days[holder.budget_period].stop),
        )
        for holder in holders
    ]


def budget_use(holder: DevKey | Tenant, now: float) -> BudgetUse:
    return budget_uses([holder], now)[0]


def _spent(accounts: list[int], days: range) -> dict[int, int]:
    spent: dict[int, int] = {}
    for first in range(0, len(accounts), _ACCOUNTS_AT_ONCE):
        some = accounts[first : first + _ACCOUNTS_AT_ONCE]
        rows = Spending.objects.filter(account__in=some, day__gte=days.start, day__lt=days.stop)
        spent.update(rows.values_list("account").annotate(Sum("amount")))
    return spent


def _account(holder: DevKey | Tenant) -> int:
    return holder.pk if isinstance(holder, DevKey) else tenant_account(holder.pk)


def _start(day: int) -> datetime:
    return datetime.fromtimestamp(day * DAY_SECONDS, UTC)
