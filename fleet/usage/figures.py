"""Turns sums into the figures that people read. None is unknown, which is never zero."""

from dataclasses import dataclass

from bus.money import from_nanos
from fleet.models import UsageSettings
from fleet.usage.histogram import LatencyKind
from fleet.usage.totals import Totals

_SAMPLED = ("fleet", "endpoint", "tenant")  # a tree knows neither aliases nor keys


@dataclass(frozen=True)
class FirstToken:
    """Percentiles of the time to first token, in milliseconds."""

    hit_p50: float | None
    hit_p99: float | None
    miss_p50: float | None
    miss_p99: float | None
    whole_replies: bool  # nothing was streamed, so these are times to the last token


@dataclass(frozen=True)
class Estimates:
    prefill_seconds_saved: float | None
    cost_saved: float | None
    kv_tokens_saved: int | None
    kv_bytes_saved: int | None


@dataclass(frozen=True)
class Figures:
    requests: int
    failed: int
    hits: int
    misses: int
    unreported: int
    prompt_tokens: int
    reported_tokens: int
    cached_tokens: int | None
    completion_tokens: int
    hit_rate: float | None
    cost: float
    saved: float
    ttft_ms: FirstToken
    estimates: Estimates


def figures(
    totals: Totals, dimension: str, fleet: Totals, settings: UsageSettings, *, whole_replies: bool
) -> Figures:
    """`fleet` is the whole fleet's totals over the same time."""
    cached = totals.cached_tokens if totals.reported_tokens else None
    price, token_bytes = settings.price_per_million_tokens, settings.kv_bytes_per_token
    kv_tokens = _mean_shared_tokens(totals, dimension, fleet)
    cost_is_known = totals.prefill_saved_ms > 0 or cached == 0
    return Figures(
        requests=totals.requests,
        failed=totals.failed,
        hits=totals.hits,
        misses=totals.misses,
        unreported=totals.unreported,
        prompt_tokens=totals.prompt_tokens,
        reported_tokens=totals.reported_tokens,
        cached_tokens=cached,
        completion_tokens=totals.completion_tokens,
        hit_rate=None if cached is None else cached / totals.reported_tokens,
        cost=from_nanos(totals.cost),
        saved=from_nanos(totals.saved),
        ttft_ms=_first_token(totals, whole_replies),
        estimates=Estimates(
            prefill_seconds_saved=totals.prefill_saved_ms / 1000 if cost_is_known else None,
            cost_saved=None if cached is None or price is None else cached * price / 1e6,
            kv_tokens_saved=kv_tokens,
            kv_bytes_saved=kv_tokens * token_bytes
            if kv_tokens is not None and token_bytes
            else None,
        ),
    )


def has_only_whole_replies(totals: Totals) -> bool:
    return bool(totals.times.cells.any()) and not (
        totals.times.count(LatencyKind.HIT) or totals.times.count(LatencyKind.MISS)
    )


def _first_token(totals: Totals, whole_replies: bool) -> FirstToken:
    hit, miss = (
        (LatencyKind.WHOLE_HIT, LatencyKind.WHOLE_MISS)
        if whole_replies
        else (LatencyKind.HIT, LatencyKind.MISS)
    )
    at = totals.times.percentile
    return FirstToken(at(hit, 50), at(hit, 99), at(miss, 50), at(miss, 99), whole_replies)


def _mean_shared_tokens(totals: Totals, dimension: str, fleet: Totals) -> int | None:
    if not fleet.tree_samples:
        return None
    if dimension in _SAMPLED:
        return round(totals.shared_tokens / fleet.tree_samples)
    if not totals.reported_tokens:
        return None
    share = totals.cached_tokens / max(1, fleet.cached_tokens)
    return round(share * fleet.shared_tokens / fleet.tree_samples)
