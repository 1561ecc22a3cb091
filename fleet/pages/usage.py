"""The part of a page that shows one scope's figures and charts: the overview's, or a key's."""

from typing import Any

from django.core.exceptions import BadRequest
from django.core.paginator import Paginator
from django.http import HttpRequest

from fleet.pages.charts import Chart, Line
from fleet.serializers.usage import ScopeQuery
from fleet.usage.reports import Point, Report
from fleet.usage.windows import DIMENSIONS, WINDOWS, Scope

_MEMBERS_SHOWN = 15
_REFRESH_SECONDS = {"live": 2, "1h": 5}
_STEPS = {"live": "10 seconds", "1h": "minute", "24h": "30 minutes", "7d": "6 hours", "30d": "day"}


def usage_query(request: HttpRequest) -> ScopeQuery:
    known = ("window", *DIMENSIONS)
    query = ScopeQuery(data={name: text for name in known if (text := request.GET.get(name))})
    if not query.is_valid():
        raise BadRequest(query.errors)
    return query


def usage_context(report: Report, scope: Scope) -> dict[str, Any]:
    history, window = report.history(scope), report.window
    return {
        "windows": WINDOWS.values(),
        "window": window,
        "refresh_seconds": _REFRESH_SECONDS.get(window.name, 60),
        "prices": report.settings,
        "totals": history.totals,
        "charts": _charts(history.series, _STEPS[window.name]),
    }


def breakdown_context(request: HttpRequest, report: Report, default: str) -> dict[str, Any]:
    by = request.GET.get("by", "")
    by = by if by in DIMENSIONS else default
    page = Paginator(report.ranking(by), _MEMBERS_SHOWN).get_page(request.GET.get("page"))
    return {
        "dimensions": DIMENSIONS,
        "by": by,
        "by_label": DIMENSIONS[by],
        "page": page,
        "members": report.members(by, list(page)),
    }


def _charts(series: list[Point], step: str) -> list[Chart]:
    x = [point.at.timestamp() for point in series]
    figures = [point.figures for point in series]
    times = [each.ttft_ms for each in figures]
    hit_rate = [Line("Reused share of prompt tokens", [each.hit_rate for each in figures])]
    first_token = [
        Line("Hit P50", [each.hit_p50 for each in times]),
        Line("Hit P99", [each.hit_p99 for each in times], dashed=True),
        Line("Miss P50", [each.miss_p50 for each in times], tone=2),
        Line("Miss P99", [each.miss_p99 for each in times], tone=2, dashed=True),
    ]
    requests = [
        Line("Hits", [each.hits for each in figures]),
        Line("Misses", [each.misses for each in figures], tone=2),
    ]
    rare = (
        Line("Unreported", [each.unreported for each in figures], tone=6),
        Line("Failed", [each.failed for each in figures], tone=4),
    )
    requests += [line for line in rare if any(line.y)]
    measure = "at most" if times[0].whole_replies else "log scale"
    return [
        Chart("Hit rate", "rate", x, hit_rate, note="times in UTC"),
        Chart("Time to first token", "ms", x, first_token, log=True, note=measure),
        Chart("Requests", "count", x, requests, note=f"per {step}"),
    ]
