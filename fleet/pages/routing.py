"""The pages of model aliases and routing rules."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.models import Destination, DevKey, ModelAlias, RoutingRule
from fleet.pages.editor import Editor
from fleet.pages.forms import Input
from fleet.pages.listing import names, page_of, tenant_names
from fleet.serializers.routing import AliasSerializer, RuleSerializer


def rules(request: HttpRequest) -> HttpResponse:
    found = RoutingRule.objects.select_related("model_alias", "destination", "tenant", "dev_key")
    page = page_of(request, found.order_by("model_alias__name", "priority", "id"))
    return render(request, "routing/rules.html", {"section": "rules", "page": page})


class AliasEditor(Editor):
    noun = "model alias"
    section = "aliases"
    objects = ModelAlias.objects.all()
    serializer = AliasSerializer
    removal_effect = "Clients that ask for this name will get 404."

    def inputs(self, target: ModelAlias | None) -> list[Input]:
        meaning = "What clients send as the model. A * matches anything, as in claude-*."
        return [Input("name", "Name", meaning, placeholder="llama-3.1-8b", required=True)]


class RuleEditor(Editor):
    noun = "routing rule"
    section = "rules"
    objects = RoutingRule.objects.all()
    serializer = RuleSerializer
    removal_effect = "Running requests finish. New ones follow the alias's other rules."

    def inputs(self, target: RoutingRule | None) -> list[Input]:
        keys = {str(key.pk): f"{key} ({key.hint})" for key in DevKey.unrevoked().order_by("name")}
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
                choices={"": "Choose…"} | {name: name for name in names(Destination)},
            ),
            Input(
                "upstream_model",
                "Upstream model",
                "The name that the engine knows the model by, if it is not the alias.",
                nullable=True,
            ),
            Input(
                "priority", "Priority", "Lower goes first; the rest are fallbacks.", "number", "0"
            ),
            Input("weight", "Weight", "Its share among rules of one priority.", "number", "1"),
            Input(
                "overflow_after_seconds",
                "Overflow after",
                "In seconds. A request that would wait longer goes to the next priority.",
                placeholder="Never",
                nullable=True,
            ),
            Input(
                "tenant",
                "Only for tenant",
                placeholder="Every tenant",
                nullable=True,
                suggestions=tenant_names(),
            ),
            Input(
                "dev_key",
                "Only for key",
                kind="select",
                nullable=True,
                choices={"": "Every key"} | keys,
            ),
        ]
