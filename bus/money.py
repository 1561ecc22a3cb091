"""Money as a whole number of billionths of the fleet's currency, so that every sum is exact."""

from decimal import Decimal

DECIMALS = 9
NANOS: int = 10**DECIMALS


def to_nanos(amount: float) -> int:
    """Converts the digits that were typed, not the binary fraction that is nearest to them."""
    return round(Decimal(repr(amount)) * NANOS)


def from_nanos(nanos: int) -> float:
    return nanos / NANOS


def plain(nanos: int) -> str:
    """The exact amount, with no exponent and no trailing zeros."""
    return f"{Decimal(nanos).scaleb(-DECIMALS).normalize():f}"
