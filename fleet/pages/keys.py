"""The pages of dev keys: their secrets, their two switches, and their usage."""

import time
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views import View
from django.views.decorators.http import require_POST

from bus.catalog import Catalog, Skills
from fleet.catalog.publish import (
    NOT_IN_FORCE,
    build_catalog,
    catalog_keys,
    catalog_rules,
    catalog_tenants,
    config_transaction,
    publish,
)
from fleet.endpoints.engine_kinds import key_caveats
from fleet.misses.causes import ranked
from fleet.models import Destination, DevKey, Tenant
from fleet.models.tenants import DEFAULT_TENANT
from fleet.pages.destination_status import statuses
from fleet.pages.editor import Editor, SecretPage, announce
from fleet.pages.forms import Input
from fleet.pages.limits import PRIORITIES, budget_inputs, limit_input, models_input, rate_inputs
from fleet.pages.listing import page_of, tenant_names
from fleet.pages.model_status import keys_that_reach
from fleet.pages.snippets import key_snippets
from fleet.pages.usage import usage_context, usage_query
from fleet.serializers.keys import DevKeySerializer, SkillsSerializer
from fleet.serializers.warnings import likely_typo
from fleet.usage.budgets import budget_uses
from fleet.usage.reports import Report
from fleet.usage.windows import WINDOWS, Scope
from gateway.routing.rules import RoutingTable

_SEARCH_WORDS = 10
_EFFECTS = {
    Skills(False, False): "Nothing is reused or kept. Requests go to the least loaded endpoint.",
    Skills(True, False): "Only tool schemas and leading system messages are reused.",
    Skills(False, True): "Any shared prefix is reused.",
    Skills(True, True): "Any shared prefix is reused, and a recurring system prompt is protected.",
}


@dataclass(frozen=True)
class Switches:
    key: DevKey
    effect: str
    caveats: list[str]


def _switches(*keys: DevKey) -> list[Switches]:
    """Each key's skill switches, with the caveats of the engines that the key can reach."""
    routing_table = RoutingTable(Catalog(rules=catalog_rules(), tenants=catalog_tenants()))
    published = {key.id: key for key in catalog_keys(Q(pk__in=[key.pk for key in keys]))}
    engines_at = {
        each.destination.name: each.engines for each in statuses(Destination.objects.all())
    }
    found = []
    for key in keys:
        aliases = routing_table.aliases(published[key.pk]) if key.pk in published else {}
        reached = {rule.destination for rules in aliases.values() for rule in rules}
        engines = {engine for name in reached for engine in engines_at.get(name, ())}
        skills = Skills(key.prefix_kv_cache, key.radix_cache_attention)
        found.append(Switches(key, _EFFECTS[skills], key_caveats(engines, skills)))
    return found


def index(request: HttpRequest) -> HttpResponse:
    search, model = (request.GET.get(name, "").replace("\0", "").strip() for name in ("q", "model"))
    page = page_of(request, _matching(search, model).order_by("-id"))
    report = Report(WINDOWS["24h"], time.time())
    today = report.members("dev_key", [str(key.pk) for key in page])
    switches = _switches(*page)
    context = {
        "section": "keys",
        "search": search,
        "model": model,
        "page": page,
        "rows": list(zip(switches, today, budget_uses(list(page), time.time()), strict=True)),
        "currency": report.settings.currency,
        "caveats": sorted({caveat for each in switches for caveat in each.caveats}),
    }
    return render(request, "keys/index.html", context)


def _matching(search: str, model: str) -> QuerySet[DevKey]:
    """The keys that can use `model`, if one is given, and match every word of `search`."""
    keys = DevKey.unrevoked()
    for word in search.split()[:_SEARCH_WORDS]:
        by_secret = Q(hint__endswith=word[-4:]) if word.startswith("sk-ace-") else Q()
        named = Q(name__icontains=word) | Q(tenant__name__icontains=word)
        keys = keys.filter(named | Q(hint__iendswith=f"…{word}") | by_secret)
    if model:
        keys = keys.filter(pk__in=[key.id for key in keys_that_reach(model, build_catalog())])
    return keys


def usage(request: HttpRequest, pk: int) -> HttpResponse:
    key = get_object_or_404(DevKey.objects.select_related("tenant"), pk=pk)
    report = usage_query(request).report()
    context = {
        "section": "keys",
        "key": key,
        "row": None if key.revoked_at else _switches(key)[0],
        "budgets": budget_uses([key, key.tenant], time.time()),
        "causes": ranked(key.pk, report.since),
        **usage_context(report, Scope("dev_key", str(key.pk))),
    }
    return render(request, "keys/usage.html", context)


class Rotation(View):
    def get(self, request: HttpRequest, pk: int) -> HttpResponse:
        key = get_object_or_404(DevKey.unrevoked(), pk=pk)
        return render(request, "keys/rotate.html", {"section": "keys", "key": key})

    def post(self, request: HttpRequest, pk: int) -> HttpResponse:
        with config_transaction(DevKey.only(pk)):
            key = get_object_or_404(DevKey.unrevoked(), pk=pk)
            if request.POST.get("replaces") != key.hint:  # the page was left open
                messages.warning(request, f"{key} was already rotated, and is left as it is.")
                return redirect("keys")
            key.rotate()
        announce(request, f"Rotated {key}. Its old secret no longer works.")
        return _show_secret(request, key)


def _show_secret(request: HttpRequest, key: DevKey) -> HttpResponse:
    snippets = key_snippets(request, key)
    return SecretPage(request, "keys/created.html", key, section="keys", **snippets)


@require_POST
def switch(request: HttpRequest, pk: int) -> HttpResponse:
    """Takes one skill at a time, so that a page left open cannot undo a change to the other."""
    change = {request.POST.get("skill", ""): "on" in request.POST}
    with config_transaction(DevKey.only(pk)):
        key = get_object_or_404(DevKey.unrevoked(), pk=pk)
        serializer = SkillsSerializer(key, change)
        if not serializer.is_valid():
            return HttpResponse("Unknown skill.", status=400)
        serializer.save()
    in_force = publish()
    context = {"row": _switches(key)[0], "saved": True, "warning": "" if in_force else NOT_IN_FORCE}
    return render(request, "keys/_effect.html", context)


class KeyEditor(Editor):
    noun = "dev key"
    section = "keys"
    objects = DevKey.unrevoked()
    serializer = DevKeySerializer
    template = "keys/form.html"
    removal_verb = "Revoke"
    removal_effect = "Running requests finish, and new ones get 401."

    def inputs(self, target: DevKey | None) -> list[Input]:
        return [
            Input("name", "Name", placeholder="support-bot", required=True),
            Input(
                "tenant",
                "Tenant",
                "Keys of one tenant share a cache, pins and rules; tenants never do. "
                "A new name creates one.",
                placeholder=DEFAULT_TENANT,
                suggestions=tenant_names(),
            ),
            models_input("With none ticked or typed, it may use every alias that its tenant may."),
            *rate_inputs(),
            limit_input("max_concurrent", "Concurrent requests"),
            *budget_inputs(),
            Input(
                "priority",
                "Priority",
                "Under overload, interactive requests go first and batch requests last.",
                "select",
                choices=PRIORITIES,
            ),
            Input("expires_at", "Expires", "In UTC. Blank is never.", "moment"),
        ]

    def context(self, target: DevKey | None) -> dict[str, Any]:
        return {"row": _switches(target)[0]} if target else {}

    def keys_touched(self) -> Q:
        return DevKey.only(self.kwargs.get("pk"))

    def warnings(self, target: DevKey | None, change: dict[str, Any]) -> list[str]:
        found = likely_typo(Tenant, change.get("tenant"))
        if DevKey.unrevoked().filter(name=change.get("name")).exists():
            found.append(f"Another dev key is already named “{change['name']}”.")
        tenant = change.get("tenant") or DEFAULT_TENANT
        if target and "tenant" in change and tenant != target.tenant.name:
            found.append(f"The key will no longer reuse the cache and pins of “{target.tenant}”.")
            following = target.rules.filter(tenant=target.tenant)
            found += [f"Its {rule} follows it to the new tenant." for rule in following]
        return found

    @classmethod
    def removal_warnings(cls, target: DevKey) -> list[str]:
        return [f"This also deletes {rule}." for rule in target.rules.all()]

    def created(self, target: DevKey) -> HttpResponse:
        return _show_secret(self.request, target)
