"""What keys and tenants have spent, as gateways and control tell each other, and its periods."""

from datetime import date, timedelta

from bus.catalog import Period

DAY_SECONDS = 86_400
_DAY_ZERO = date(1970, 1, 1)


def key_account(key_id: int) -> str:
    """An account is what spending is counted under. It is named by id, so it follows a rename."""
    return f"key:{key_id}"


def tenant_account(tenant_id: int) -> str:
    return f"tenant:{tenant_id}"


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
