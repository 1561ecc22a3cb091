"""The pages of model aliases and routing rules."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.endpoints.model_names import missing_model
from fleet.endpoints.status import Presence, endpoints
from fleet.models import Destination, DevKey, ModelAlias, RoutingRule, Tenant, UsageSettings
from fleet.pages.editor import Editor
from fleet.pages.forms import Input
from fleet.pages.listing import choices, key_choices, names, page_of
from fleet.serializers.routing import AliasSerializer, RuleSerializer
from fleet.serializers.warnings import likely_typo, listed
from gateway.routing.rules import matches


def rules(request: HttpRequest) -> HttpResponse:
    found = RoutingRule.objects.select_related("model_alias", "destination", "tenant", "dev_key")
    page = page_of(request, found.order_by("model_alias__name", "priority", "id"))
    return render(request, "routing/rules.html", {"section": "rules", "page": page})


class AliasEditor(Editor):
    noun = "model alias"
    section = "aliases"
    objects = ModelAlias.objects.all()
    serializer = AliasSerializer
    removal_effect = "It has no rule, so no request changes its route."

    def inputs(self, target: ModelAlias | None) -> list[Input]:
        meaning = "What clients send as the model. A * matches anything, as in claude-*."
        unit = f"In {UsageSettings.current().currency} for a million tokens."
        return [
            Input("name", "Name", meaning, placeholder="llama-3.1-8b", required=True),
            Input(
                "input_price", "Input price", f"{unit} Past requests keep theirs.", "number", "Free"
            ),
            Input("cached_price", "Cached input price", unit, "number", "As other input"),
            Input("output_price", "Output price", unit, "number", "Free"),
        ]

    def warnings(self, target: ModelAlias | None, change: dict[str, Any]) -> list[str]:
        if target is None:
            return likely_typo(ModelAlias, change["name"])
        if "name" not in change:
            return []
        found = []
        for noun, holders in _holders().items():
            following = [each for each in holders if target.name in each.models]
            losing = [
                each
                for each in holders
                if _names(each, target.name)
                and not (target.name in each.models or _names(each, change["name"]))
            ]
            if following:
                found.append(f"These {noun} follow the new name: {listed(following)}.")
            if losing:
                found.append(
                    f"These {noun} lose it, as their wildcards miss it now: {listed(losing)}."
                )
        return found

    def removal_warnings(self, target: ModelAlias) -> list[str]:
        return [
            f"These {noun} keep its name among their models: {listed(keeping)}."
            for noun, holders in _holders().items()
            if (keeping := holders.filter(allowed__alias=target))
        ]


def _holders() -> dict[str, QuerySet[Any]]:
    """All that may be limited to some models, by the word for them."""
    tenants = Tenant.objects.prefetch_related("allowed__alias")
    return {"keys": DevKey.unrevoked().order_by("id"), "tenants": tenants.order_by("id")}


def _names(holder: DevKey | Tenant, alias: str) -> bool:
    return any(matches(name, alias) for name in holder.models)


class RuleEditor(Editor):
    noun = "routing rule"
    section = "rules"
    objects = RoutingRule.objects.all()
    serializer = RuleSerializer
    removal_effect = "Running requests finish."

    def inputs(self, target: RoutingRule | None) -> list[Input]:
        return [
            Input(
                "model_alias",
                "Model alias",
                "A new name creates the alias.",
                required=True,
                suggestions=names(ModelAlias),
            ),
            Input(
                "destination",
                "Destination",
                kind="select",
                required=True,
                choices={"": "Choose…"} | choices(Destination),
            ),
            Input(
                "upstream_model",
                "Upstream model",
                "The name that the engine knows the model by, if it is not the alias.",
            ),
            Input(
                "priority", "Priority", "Lower goes first; the rest are fallbacks.", "number", "0"
            ),
            Input("weight", "Weight", "Its share among rules of one priority.", "number", "1"),
            Input(
                "overflow_after_seconds",
                "Overflow after",
                "In seconds. A request that would wait longer goes to the next priority.",
                "number",
                "Never",
            ),
            Input(
                "tenant",
                "Only for tenant",
                kind="select",
                choices={"": "Every tenant"} | choices(Tenant),
            ),
            Input(
                "dev_key",
                "Only for key",
                kind="select",
                choices={"": "Every key"} | key_choices(),
            ),
        ]

    def warnings(self, target: RoutingRule | None, change: dict[str, Any]) -> list[str]:
        alias, upstream_model = (
            str(change.get(name, getattr(target, name, "")))
            for name in ("model_alias", "upstream_model")
        )
        found = likely_typo(ModelAlias, alias)
        for endpoint in endpoints(Presence.now()):
            if endpoint.destination == change["destination"] and endpoint.up:
                missing = missing_model(endpoint.engine, endpoint.models, alias, upstream_model)
                found += [f"{endpoint.url}: {missing}"] if missing else []
        return found
