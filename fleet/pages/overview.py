"""The home page: what the cache saves, and for whom."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from fleet.models import DevKey, RequestRecord, RoutingRule, UsageSettings
from fleet.pages import forms
from fleet.pages.editor import FormPage, announce
from fleet.pages.model_status import ModelStatus, aliases_with_rules, model_statuses
from fleet.pages.usage import breakdown_context, usage_context, usage_query
from fleet.serializers.fields import Strict
from fleet.serializers.usage import UsageSettingsSerializer
from fleet.usage.reports import names_of
from fleet.usage.windows import DIMENSIONS, FLEET

_MODELS_SHOWN = 6
_SETTINGS = (
    forms.Input(
        "price_per_million_tokens",
        "Price of a million prompt tokens",
        "For an estimate of what the cache saves, while no model has prices of its own.",
        placeholder="0.20",
    ),
    forms.Input("currency", "Currency", "A sign or a code, such as € or CHF.", required=True),
    forms.Input(
        "kv_bytes_per_token",
        "KV bytes of a token",
        "Shows KV saved as memory. Llama 3.1 8B in 16 bits takes 131,072.",
        "number",
    ),
    forms.Input(
        "retention_days",
        "Days to keep requests",
        "Older ones leave the log for good. Their sums stay, except those by end user.",
        "number",
        required=True,
    ),
    forms.Input(
        "hash_end_users",
        "Keep only a hash of each end user",
        "Their names are personal data. A filter by name still finds their requests.",
        "checkbox",
    ),
)


def index(request: HttpRequest) -> HttpResponse:
    query = usage_query(request)
    report, scope = query.report(), query.scope()
    context = {"section": "overview", **usage_context(report, scope)}
    if scope == FLEET and "HX-Request" not in request.headers:
        context["models"] = _models()
    if scope != FLEET:
        name = names_of(scope.dimension, [scope.member])[scope.member]
        context |= {"scope": scope, "scope_kind": DIMENSIONS[scope.dimension], "scope_name": name}
    elif context["totals"].requests:
        context |= breakdown_context(request, report, "model_alias")
    elif not RequestRecord.objects.exists():
        context["first_steps"] = {
            "rule": RoutingRule.objects.exists(),
            "key": DevKey.unrevoked().exists(),
        }
    return render(request, "overview/index.html", context)


def models(request: HttpRequest) -> HttpResponse:
    return render(request, "overview/_models.html", {"models": _models()})


def _models() -> list[ModelStatus]:
    """The first few models, beginning with those that are not fully serving."""
    found = model_statuses(aliases_with_rules())
    return sorted(found, key=lambda model: model.is_well)[:_MODELS_SHOWN]


class SettingsPage(FormPage):
    section = "overview"
    serializer = UsageSettingsSerializer
    template = "overview/settings.html"

    def find(self) -> UsageSettings:
        return UsageSettings.current()

    def inputs(self, target: UsageSettings) -> Sequence[forms.Input]:
        return _SETTINGS

    def warnings(self, target: UsageSettings, change: dict[str, Any]) -> list[str]:
        days = change.get("retention_days", target.retention_days)
        older = RequestRecord.objects.filter(at__lt=timezone.now() - timedelta(days=days))
        if days < target.retention_days and older.exists():
            return [f"The log has requests from over {days} days ago. They will be deleted."]
        if change.get("hash_end_users") and RequestRecord.objects.exclude(end_user=None).exists():
            return ["The names of past end users will be replaced too. That cannot be undone."]
        return []

    def saved(self, target: UsageSettings, serializer: Strict) -> HttpResponse:
        in_catalog = "hash_end_users" in serializer.validated_data
        announce(self.request, "Saved the price and retention.", in_catalog)
        return redirect("overview")
