"""Prices a request's tokens."""

from bus.catalog import Prices
from bus.usage import MAX_COST

_MILLION = 1_000_000


def cost_of(prices: Prices, prompt: int, cached: int, completion: int) -> int:
    """`prompt` includes `cached`. The exact amount is rounded once, to the units of `bus.money`."""
    cached = min(cached, prompt)
    input_cost = (prompt - cached) * prices.input + cached * prices.cached
    return _rounded(input_cost + completion * prices.output)


def saving_of(prices: Prices, prompt: int, cached: int) -> int:
    """How much more the request would have cost with nothing cached."""
    return _rounded(min(cached, prompt) * max(0, prices.input - prices.cached))


def _rounded(millionths: int) -> int:
    return min((millionths + _MILLION // 2) // _MILLION, MAX_COST)
