"""What keys and tenants have spent, as gateways and control tell each other, and its periods."""

from datetime import date, timedelta
from typing import Literal, NamedTuple

from msgspec import Struct

Period = Literal["day", "week", "month"]  # in UTC; a week begins on Monday

DAY_SECONDS = 86_400
_DAY_ZERO = date(1970, 1, 1)


class DayTotal(NamedTuple):
    """All that one gateway process has charged an account on one day, so far."""

    account: int
    day: int
    gateway: str
    amount: int


class SpendingReport(Struct, frozen=True):
    """What a gateway tells the others. See `gateway.limits.ledger`."""

    gateway: str
    sequence: int
    seen: dict[str, int]  # the latest report that it has read, of each other gateway
    totals: list[DayTotal]
    urgent: bool = False  # requests wait for the others' answers
    last: bool = False  # it is stopping


class StoredSpending(Struct, frozen=True):
    """What control has stored."""

    first_day: int
    # By account, the spending before `first_day`, in the periods that the day before it is in.
    earlier: dict[Period, dict[int, int]] = {}
    totals: list[DayTotal] = []  # from `first_day` on


def tenant_account(tenant_id: int) -> int:
    """Usage is counted under an account. A key's is its id, so a tenant's is negative."""
    return -tenant_id


def day_of(at: float) -> int:
    """The day in UTC, counted from 1970."""
    return int(at // DAY_SECONDS)


def days_of(period: Period, day: int) -> range:
    """The days of the period that `day` is in."""
    if period == "day":
        return range(day, day + 1)
    today = _DAY_ZERO + timedelta(day)
    if period == "week":
        return range(day - today.weekday(), day - today.weekday() + 7)
    first = today.replace(day=1)
    following = (first + timedelta(31)).replace(day=1)
    return range((first - _DAY_ZERO).days, (following - _DAY_ZERO).days)
