"""The pages of dev keys: their secrets, their two switches, and their usage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views import View
from django.views.decorators.http import require_POST

from bus.catalog import Skills
from fleet.access.roles import open_to_members
from fleet.access.visibility import Visible, visible_to
from fleet.catalog.publish import (
    NOT_IN_FORCE,
    catalog_keys,
    config_transaction,
    publish,
)
from fleet.catalog.routes import keys_that_reach, routing_table
from fleet.endpoints.engine_kinds import key_caveats
from fleet.misses.causes import ranked
from fleet.models import Destination, DevKey
from fleet.pages.destination_status import statuses
from fleet.pages.editor import SecretPage, announce
from fleet.pages.listing import page_of
from fleet.pages.snippets import key_snippets
from fleet.pages.usage import usage_context, usage_query
from fleet.serializers.keys import SkillsSerializer
from fleet.usage.budgets import budget_uses
from fleet.usage.reports import Report
from fleet.usage.windows import WINDOWS, Scope

_FILTERS = ("q", "model", "owner")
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


def switches(*keys: DevKey) -> list[Switches]:
    """Each key's skill switches, with the caveats of the engines that the key can reach."""
    table = routing_table()
    published = {key.id: key for key in catalog_keys(Q(pk__in=[key.pk for key in keys]))}
    engines_at = {
        each.destination.name: each.engines for each in statuses(Destination.objects.all())
    }
    found = []
    for key in keys:
        aliases = table.aliases(published[key.pk]) if key.pk in published else {}
        reached = {rule.destination for rules in aliases.values() for rule in rules}
        engines = {engine for name in reached for engine in engines_at.get(name, ())}
        skills = Skills(key.prefix_kv_cache, key.radix_cache_attention)
        found.append(Switches(key, _EFFECTS[skills], key_caveats(engines, skills)))
    return found


def key_rows(keys: Sequence[DevKey]) -> dict[str, Any]:
    """The context of `keys/_table.html`."""
    report = Report(WINDOWS["24h"], time.time())
    today = report.members("dev_key", [str(key.pk) for key in keys])
    rows = switches(*keys)
    return {
        "rows": list(zip(rows, today, budget_uses(keys, time.time()), strict=True)),
        "currency": report.settings.currency,
        "caveats": sorted({caveat for each in rows for caveat in each.caveats}),
    }


@open_to_members
def index(request: HttpRequest) -> HttpResponse:
    asked = {name: request.GET.get(name, "").replace("\0", "").strip() for name in _FILTERS}
    page = page_of(request, _matching(visible_to(request.user), **asked))
    keys = list(DevKey.unrevoked().filter(pk__in=list(page)).order_by("-id"))
    context = {"section": "keys", "page": page, "is_filtered": any(asked.values()), **asked}
    return render(request, "keys/index.html", context | key_rows(keys))


def _matching(visible: Visible, q: str, model: str, owner: str) -> list[int]:
    """The ids, newest first, of the keys that match every word of `q`, and the other filters."""
    keys = visible.keys().filter(owner__username=owner) if owner else visible.keys()
    for word in q.split()[:_SEARCH_WORDS]:
        by_secret = Q(hint__endswith=word[-4:]) if word.startswith("sk-ace-") else Q()
        named = Q(name__icontains=word) | Q(tenant__name__icontains=word)
        named |= Q(owner__username__icontains=word)
        keys = keys.filter(named | Q(hint__iendswith=f"…{word}") | by_secret)
    if model:
        return keys_that_reach(model, keys)
    return list(keys.order_by("-id").values_list("pk", flat=True))


def _find(request: HttpRequest, pk: int) -> DevKey:
    return get_object_or_404(visible_to(request.user).keys(), pk=pk)


@open_to_members
def recipes(request: HttpRequest, pk: int) -> HttpResponse:
    key = _find(request, pk)
    context = {"section": "keys", "key": key, **key_snippets(request, key)}
    return render(request, "keys/recipes.html", context)


@open_to_members
def usage(request: HttpRequest, pk: int) -> HttpResponse:
    visible = visible_to(request.user)
    key = get_object_or_404(visible.keys(DevKey.objects.select_related("tenant")), pk=pk)
    report = usage_query(request).report(visible)
    context = {
        "section": "keys",
        "key": key,
        "row": None if key.revoked_at else switches(key)[0],
        "budgets": budget_uses([key, key.tenant], time.time()),
        "causes": ranked(key.pk, report.since),
        **usage_context(report, Scope("dev_key", str(key.pk))),
    }
    return render(request, "keys/usage.html", context)


@open_to_members
class Rotation(View):
    def get(self, request: HttpRequest, pk: int) -> HttpResponse:
        key = _find(request, pk)
        return render(request, "keys/rotate.html", {"section": "keys", "key": key})

    def post(self, request: HttpRequest, pk: int) -> HttpResponse:
        with config_transaction(DevKey.only(pk)):
            key = _find(request, pk)
            if request.POST.get("replaces") != key.hint:  # the page was left open
                messages.warning(request, f"{key} was already rotated, and is left as it is.")
                return redirect("keys")
            key.rotate()
        announce(request, f"Rotated {key}. Its old secret no longer works.")
        return show_secret(request, key)


def show_secret(request: HttpRequest, key: DevKey) -> HttpResponse:
    snippets = key_snippets(request, key)
    return SecretPage(request, "keys/created.html", key, section="keys", **snippets)


@open_to_members
@require_POST
def switch(request: HttpRequest, pk: int) -> HttpResponse:
    """Takes one skill at a time, so that a page left open cannot undo a change to the other."""
    change = {request.POST.get("skill", ""): "on" in request.POST}
    with config_transaction(DevKey.only(pk)):
        key = _find(request, pk)
        serializer = SkillsSerializer(key, change)
        if not serializer.is_valid():
            return HttpResponse("Unknown skill.", status=400)
        serializer.save()
    in_force = publish()
    context = {"row": switches(key)[0], "saved": True, "warning": "" if in_force else NOT_IN_FORCE}
    return render(request, "keys/_effect.html", context)
