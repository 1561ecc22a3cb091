"""Which fleets a plan tries, and which of them is enough."""

import math
from typing import Any

import numpy as np

from fleet.models import Plan
from fleet.planner.sweep import Summary
from fleet.planner.today import Today
from gateway.simulator.ace_engine import PAGE_TOKENS
from gateway.simulator.replay import MAX_ENGINES

ENOUGH = 0.95  # of the best possible hit rate
MIN_CACHE_TOKENS = 256

_FOR_FEWER_ENGINES = 1.5  # times the least cache, since an engine costs more than its cache
_MAX_SIZES = 10
_MIN_STEP = 1.25  # from one size to the next
_MAX_RANGE = 100  # from the smallest size to the largest


def least_cache_tokens(longest_tokens: int, today: Today | None) -> int:
    """The smallest cache that serves the longest request, beside the destination's pins."""
    pinned = today.pinned_tokens if today else 0
    for_pins = pinned / today.pinned_share if today and today.pinned_share else 0
    needed = max(longest_tokens + pinned + 2 * PAGE_TOKENS, for_pins, MIN_CACHE_TOKENS)
    return PAGE_TOKENS * math.ceil(needed / PAGE_TOKENS)


def default_sizes(least_tokens: int, summary: Summary, today: Today | None) -> list[int]:
    """Round sizes that can be deployed, up to one that holds the whole trace, and today's."""
    largest = summary.distinct_tokens + PAGE_TOKENS * summary.requests + least_tokens
    smallest = max(least_tokens, largest // _MAX_RANGE)
    count = min(_MAX_SIZES, 1 + math.ceil(math.log(largest / smallest, _MIN_STEP)))
    sizes = {_rounded_up(size) for size in np.geomspace(smallest, largest, count)}
    return sorted(sizes | ({today.capacity_tokens} if today and today.capacity_tokens else set()))


def default_engine_counts(today: Today | None) -> list[int]:
    now = max(1, today.engines) if today else 1
    counts = (1, 2, 4, 8) if now == 1 else (now, now + 1, 2 * now, 4 * now)
    return sorted({min(count, MAX_ENGINES) for count in counts})


def enough(plan: Plan) -> dict[str, Any] | None:
    """The point that is enough with the least cache in all, or nearly so with fewer engines."""
    points = [point for point in plan.points if _is_enough(point, plan)]
    least = min(map(_total_tokens, points), default=0)
    small = [point for point in points if _total_tokens(point) <= _FOR_FEWER_ENGINES * least]
    return min(small, key=lambda point: (point["engines"], point["capacity_tokens"]), default=None)


def today_is_enough(plan: Plan) -> bool:
    is_known = plan.today and plan.today["engines"] and plan.today["capacity_tokens"]
    return bool(is_known and plan.scenarios and _is_enough(plan.scenarios[0], plan))


def _total_tokens(point: dict[str, Any]) -> int:
    return int(point["engines"] * point["capacity_tokens"])


def _is_enough(fleet: dict[str, Any], plan: Plan) -> bool:
    serves_all = fleet["capacity_tokens"] >= plan.least_cache_tokens
    return bool(serves_all and fleet["hit_rate"] >= ENOUGH * plan.ceiling)


def _rounded_up(size: float) -> int:
    """To two significant digits."""
    unit: int = 10 ** (len(str(int(size))) - 2)
    return unit * math.ceil(size / unit)
