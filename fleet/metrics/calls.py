"""Gives each page and REST call an id for the log, and counts it by its route."""

import logging
import re
import secrets
import time
from collections.abc import Iterable
from http import HTTPMethod

from django.http import HttpRequest, HttpResponse
from prometheus_client import Counter, Histogram, Metric

from bus.logs import request_id
from fleet.access.browser_policy import View

_CALLERS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

_calls = Counter(
    "ace_control_http_requests",
    "Calls of pages and of the REST API.",
    ["route", "method", "status"],
    registry=None,
)
_durations = Histogram(
    "ace_control_http_request_seconds",
    "Time until a reply's head.",
    ["route"],
    buckets=(0.01, 0.05, 0.25, 1, 5),
    registry=None,
)

log = logging.getLogger(__name__)


def observe(get_response: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        given = request.headers.get("X-Request-Id", "")
        earlier = request_id.set(given if _CALLERS_ID.fullmatch(given) else _new_id())
        try:
            began = time.monotonic()
            response = get_response(request)
            _count(request, response.status_code, time.monotonic() - began)
            response["X-Request-Id"] = request_id.get()
            return response
        finally:
            request_id.reset(earlier)

    return middleware


def call_families() -> Iterable[Metric]:
    for family in (*_calls.collect(), *_durations.collect()):
        family.samples = [each for each in family.samples if not each.name.endswith("_created")]
        yield family


def _new_id() -> str:
    return f"ctl_{secrets.token_hex(12)}"


def _count(request: HttpRequest, status: int, seconds: float) -> None:
    """Labels by view name, not by path, so that callers cannot create new time series."""
    route = request.resolver_match.view_name if request.resolver_match else "unknown"
    method = request.method if request.method in HTTPMethod.__members__ else "other"
    _calls.labels(route, method, status).inc()
    _durations.labels(route).observe(seconds)
    log.info("%s %s %d", method, route, status, extra={"duration_ms": round(seconds * 1000, 1)})
