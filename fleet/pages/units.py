"""Template filters that write amounts as people read them. What is unknown is a dash."""

from collections.abc import Sequence

from django import template

from bus.money import from_nanos, plain, to_nanos

register = template.Library()

UNKNOWN = "\N{EN DASH}"


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    """Formats a value to three digits, in the largest unit that fits."""
    size, unit = next((each for each in units[::-1] if value >= each[0] * 0.9995), units[0])
    amount = value / size
    return f"{amount:,.0f}{unit}" if amount >= 100 else f"{round(amount, 2):.3g}{unit}"


@register.filter
def amount(value: int | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 100_000:
        return f"{value:,}"
    return _scaled(value, [(1e3, "K"), (1e6, "M"), (1e9, "B"), (1e12, "T")])


@register.filter
def rate(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


@register.filter
def millis(ms: float | None) -> str:
    return UNKNOWN if ms is None else seconds(ms / 1000)


@register.filter
def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return _scaled(value, [(1e-3, " ms"), (1, " s"), (60, " min"), (3600, " h")])


@register.filter
def money(value: float | None, currency: str) -> str:
    """To the cent. A smaller amount gets the decimals that it needs to show."""
    if value is None:
        return UNKNOWN
    if 0 < value < 0.0001:
        return exact_money(value, currency)
    return _with_sign(f"{value:,.4f}" if 0 < value < 0.1 else f"{value:,.2f}", currency)


@register.filter
def exact_money(value: float | None, currency: str) -> str:
    if value is None:
        return UNKNOWN
    whole, _, decimals = plain(to_nanos(value)).partition(".")
    return _with_sign(f"{int(whole):,}.{decimals:0<2}", currency)


@register.filter
def in_currency(nanos: int | None) -> float | None:
    return None if nanos is None else from_nanos(nanos)


def _with_sign(digits: str, currency: str) -> str:
    return f"{digits} {currency}" if currency.isalpha() else f"{currency}{digits}"
