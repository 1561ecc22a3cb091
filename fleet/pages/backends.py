"""Settings → Custom OSS Fleet: add a backend in one step, watch its health, and drain it.

A backend is the console's word for a destination, taken with its alias and rule.
"""

from dataclasses import replace
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from fleet.catalog.publish import config_transaction
from fleet.endpoints.status import find_endpoint
from fleet.models import Destination, ModelAlias, RoutingRule
from fleet.pages import forms
from fleet.pages.destination_status import statuses
from fleet.pages.editor import FormPage, announce
from fleet.pages.listing import names
from fleet.serializers.backends import BackendSerializer
from fleet.serializers.checks import different_models, unlisted_model
from fleet.serializers.endpoints import DrainSerializer
from fleet.serializers.fields import Strict
from fleet.serializers.warnings import likely_typo, listed
from gateway.dialects.clouds import CLOUDS

_INPUTS = (
    forms.Input(
        "destination",
        "Name",
        "Use a name again to add an endpoint.",
        placeholder="vllm-primary-cluster",
        required=True,
    ),
    forms.Input(
        "endpoint",
        "Endpoint",
        "Its base URL, with or without /v1.",
        placeholder="http://vllm-service:8000",
        required=True,
    ),
    forms.Input(
        "model_alias",
        "Model Alias",
        "What clients send as the model.",
        placeholder="llama-3.1-8b",
        required=True,
    ),
    forms.Input("api_key", "API key", "Only if it asks for one. Stored encrypted.", "secret"),
    forms.Input("upstream_model", "Upstream model", "Only if it serves several."),
)


class AddEnginePage(FormPage):
    """The form alone, under Models. It leads on to the model's page."""

    section = "models"
    serializer = BackendSerializer
    template = "models/add.html"
    clouds = CLOUDS

    def inputs(self, target: None) -> list[forms.Input]:
        offered = {"model_alias": names(ModelAlias)}
        return [replace(each, suggestions=offered.get(each.name, ())) for each in _INPUTS]

    def warnings(self, target: None, change: dict[str, Any]) -> list[str]:
        alias, url = change["model_alias"], change["endpoint"]
        found = likely_typo(ModelAlias, alias)
        known = Destination.objects.filter(name=change["destination"]).first()
        api_key = change.get("encrypted_api_key", "")
        if known is None:
            upstream_model = change.get("upstream_model")
            return found + (unlisted_model(url, change, upstream_model) if upstream_model else [])
        others = known.endpoints
        if url not in others and known.aliases and alias not in known.aliases:
            found.append(
                f"“{known}” serves {listed(known.aliases)}. All its endpoints would then answer "
                f"“{alias}” as well. If this is another model, choose another name."
            )
        elif url not in others:
            found += different_models(
                [*others, url],
                vars(known) | {"encrypted_api_key": known.encrypted_api_key or api_key},
            )
        if api_key and not known.has_api_key and others != [url]:
            found.append(f"The API key will be sent to every endpoint of “{known}”.")
        rules = known.rules.filter(model_alias__name=alias)
        if rules and not rules.filter(tenant=None, dev_key=None):
            found.append(f"Only some keys reach “{known}” as “{alias}”. This adds a rule for all.")
        return found

    def saved(self, target: None, serializer: Strict) -> HttpResponse:
        rule: Any = serializer.instance
        done = f"Requests for {rule.model_alias} now go to {rule.destination}."
        if rule.model_alias.rules.count() > 1:  # other rules may come first
            done = f"Added the endpoint to {rule.destination}, a route of {rule.model_alias}."
        announce(self.request, done)
        return self.added(rule)

    def added(self, rule: RoutingRule) -> HttpResponse:
        return redirect("model", rule.model_alias_id)


class FleetPage(AddEnginePage):
    """The form above the list of backends."""

    section = "fleet"
    template = "backends/fleet.html"

    def get(self, request: HttpRequest, **route: Any) -> HttpResponse:
        if "HX-Request" in request.headers:
            return render(request, "backends/_list.html", self.context(None))
        return super().get(request)

    def context(self, target: None) -> dict[str, Any]:
        return {"statuses": statuses(Destination.objects.order_by("name"))}

    def added(self, rule: RoutingRule) -> HttpResponse:
        return redirect("fleet")


@require_POST
def drain(request: HttpRequest, endpoint_id: str) -> HttpResponse:
    serializer = DrainSerializer(find_endpoint(endpoint_id), {"draining": "drain" in request.POST})
    serializer.is_valid(raise_exception=True)
    with config_transaction():
        endpoint = serializer.save()
    outcome = "gets no new requests" if endpoint.draining else "takes requests again"
    announce(request, f"{endpoint.url} {outcome}.")
    return redirect("fleet")
