"""The request log, and each request's page: what it reused, where it went, why it missed."""

from typing import Any
from urllib.parse import urlencode

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from rest_framework.exceptions import NotFound

from bus.grant import COMPARISON_PREFIX
from bus.misses import Span
from bus.usage import HUNG_UP
from fleet.access.roles import open_to_members
from fleet.access.visibility import visible_to
from fleet.misses import wording
from fleet.misses.causes import ranked
from fleet.misses.explanation import explanation_of
from fleet.models import DevKey, RequestRecord, UsageSettings
from fleet.pages.error_codes import ERROR_CODES, error_wording
from fleet.pages.listing import ROWS
from fleet.serializers.requests import NO_MISS, LogQuery
from fleet.usage.reports import names_of
from fleet.usage.request_log import LogPage

_KEYS_OFFERED = 500
_MIN_WIDTH = 0.6  # percent of the bar, so that the smallest span is visible
_STATES = {
    "reused": "Reused",
    "unreported": "Sent before; reuse not reported",
    "lost": "Sent before, computed again",
    "changed": "Changed",
    "repeated": "Repeats behind the change",
    "new": "New",
}


@open_to_members
def index(request: HttpRequest) -> HttpResponse:
    typed_id = request.GET.get("id", "").strip().replace("\0", "")
    records = visible_to(request.user).rows(RequestRecord.objects.all())
    if typed_id and records.filter(client_request_id=typed_id).exists():
        return redirect(f"{request.path}?{urlencode({'client_request_id': typed_id})}")
    if wanted := typed_id.replace("/", ""):
        return redirect("request", wanted)
    query, visible = LogQuery(data=request.GET), visible_to(request.user)
    try:
        page = query.read(ROWS, visible) if query.is_valid() else LogPage([], None)
    except NotFound:
        raise Http404 from None
    dev_key = query.validated_data.get("dev_key")
    offered = visible.keys(DevKey.objects.order_by("name"))
    keys = dict(offered.values_list("pk", "name")[:_KEYS_OFFERED])
    shown = {record.dev_key for record in page.records}
    if dev_key is not None and (visible.key_ids is None or dev_key in visible.key_ids):
        shown.add(dev_key)
    keys |= {int(pk): name for pk, name in names_of("dev_key", set(map(str, shown))).items()}
    context = {
        "section": "requests",
        "typed": request.GET,
        "filtered": any(request.GET.values()),
        "errors": query.errors,
        "keys": keys,
        "dev_key": dev_key,
        "reasons": {NO_MISS: "No miss"} | wording.REASONS,
        "error_codes": ERROR_CODES,
        "rows": [row_of(record) | {"key": keys.get(record.dev_key)} for record in page.records],
        "shows_cost": any(record.cost for record in page.records),
        "currency": UsageSettings.current().currency,
        "older": page.next and str(page.next),
    }
    if dev_key is not None and "cursor" not in request.GET:
        context["causes"] = ranked(dev_key, visible=visible)
    return render(request, "requests/index.html", context, status=400 if query.errors else 200)


@open_to_members
def detail(request: HttpRequest, request_id: str) -> HttpResponse:
    visible = visible_to(request.user)
    record = visible.rows(
        RequestRecord.objects.filter(request_id=request_id.replace("\0", ""))
    ).first()
    context: dict[str, Any] = {"section": "requests", "request_id": request_id}
    if record is None:
        return render(request, "requests/absent.html", context, status=404)
    diagnosis = explanation_of(record, visible)
    context |= row_of(record) | {
        "key": names_of("dev_key", [str(record.dev_key)])[str(record.dev_key)],
        "diagnosis": diagnosis,
        "currency": UsageSettings.current().currency,
        "bar": _bar(diagnosis.spans) if diagnosis else [],
    }
    return render(request, "requests/detail.html", context)


def row_of(record: RequestRecord) -> dict[str, Any]:
    """A row of the request log: the record, its outcome, and that outcome's CSS class."""
    error = error_wording(record.error_code, record.status)
    is_copy = record.request_id.startswith(COMPARISON_PREFIX)
    if error:
        outcome, tone = error.title, "" if record.status == HUNG_UP else "failed"
    elif record.miss_reason:
        outcome = wording.REASONS[record.miss_reason]
        tone = "" if record.miss_reason in ("first_seen", "unknown") else "degraded"
    elif record.diagnosis:
        outcome, tone = "No miss", "healthy"
    else:
        outcome, tone = "Comparison copy" if is_copy else "Not cacheable", ""
    return {"record": record, "outcome": outcome, "tone": tone, "error": error, "is_copy": is_copy}


def _bar(spans: list[Span]) -> list[dict[str, Any]]:
    total = sum(span.tokens for span in spans)
    widths = [max(_MIN_WIDTH, 100 * span.tokens / total) for span in spans]
    scale = 100 / (sum(widths) or 1)
    return [
        {
            "span": span,
            "label": _STATES[span.state],
            "place": wording.place(span.message, span.last_message),
            "x": f"{sum(widths[:number]) * scale:.2f}%",
            "width": f"{widths[number] * scale:.2f}%",
        }
        for number, span in enumerate(spans)
    ]
