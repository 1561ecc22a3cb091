"""The list of models, and each model's page: its routes, endpoints, usage and keys."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Max, Q, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from fleet.catalog.routes import keys_that_reach
from fleet.models import DevKey, ModelAlias, RequestRecord
from fleet.pages.listing import page_of
from fleet.pages.model_status import aliases_with_rules, model_statuses
from fleet.pages.snippets import curl_snippet
from fleet.pages.usage import usage_query
from fleet.usage.reports import Report
from fleet.usage.windows import WINDOWS

_KEYS_SHOWN = 6
_REQUESTS_COUNTED = 5000  # no rollup is by both key and alias, so keys are counted in the log


@dataclass(frozen=True)
class KeyUse:
    key: DevKey
    requests: int = 0
    reported: int | None = None  # the prompt tokens of requests whose reuse is known
    cached: int | None = None
    last: datetime | None = None

    @property
    def hit_rate(self) -> float | None:
        return (self.cached or 0) / self.reported if self.reported else None

    @property
    def expired(self) -> bool:
        return self.key.expires_at is not None and self.key.expires_at.timestamp() <= time.time()


def index(request: HttpRequest) -> HttpResponse:
    """`?name=` opens that model, for pages that know it only by name."""
    if named := ModelAlias.objects.filter(name=request.GET.get("name", "")).first():
        return redirect("model", named.pk)
    page = page_of(request, aliases_with_rules())
    names = [alias.name for alias in page]
    today = Report(WINDOWS["24h"], time.time()).members("model_alias", names)
    rows = list(zip(model_statuses(page), today, strict=True))
    return render(request, "models/index.html", {"section": "models", "page": page, "rows": rows})


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    [model] = model_statuses([get_object_or_404(aliases_with_rules(), pk=pk)])
    name, report = model.alias.name, usage_query(request).report()
    by_endpoint = report.members("endpoint", [endpoint.name for endpoint in model.endpoints])
    context = {
        "section": "models",
        "model": model,
        "windows": WINDOWS.values(),
        "window": report.window,
        "currency": report.settings.currency,
        "totals": report.members("model_alias", [name])[0].figures,
        "hit_rates": {each.name: each.figures.hit_rate for each in by_endpoint},
        "snippet": curl_snippet(request, name),
        **_keys_context(name, report.since),
    }
    return render(request, "models/detail.html", context)


def _keys_context(alias: str, since: datetime) -> dict[str, Any]:
    log = RequestRecord.objects.filter(model_alias=alias, at__gte=since)
    oldest_counted = log.order_by("-at").values_list("at", flat=True)[_REQUESTS_COUNTED:].first()
    counted = log.filter(at__gt=oldest_counted) if oldest_counted else log
    sums: Iterable[Any] = counted.values("dev_key").annotate(
        requests=Count("*"),
        reported=Sum("prompt_tokens", filter=Q(cached_tokens__isnull=False)),
        cached=Sum("cached_tokens"),
        last=Max("at"),
    )
    by_key = {row.pop("dev_key"): row for row in sums}
    ids = keys_that_reach(alias, DevKey.unrevoked())
    shown = sorted(ids, key=lambda pk: -by_key[pk]["requests"] if pk in by_key else 0)[:_KEYS_SHOWN]
    keys = DevKey.objects.select_related("tenant").in_bulk(shown)
    return {
        "key_uses": [KeyUse(keys[pk], **by_key.get(pk, {})) for pk in shown],
        "key_count": len(ids),
        "requests_counted": _REQUESTS_COUNTED if oldest_counted else None,
    }
