"""Settings → Custom OSS Fleet: add a backend in one step, watch its health, and drain it.

A backend is the console's word for a destination, taken with its alias and rule.
"""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views import View
from django.views.decorators.http import require_POST

from fleet.catalog.publish import config_transaction
from fleet.endpoints.status import find_endpoint
from fleet.models import Destination, RoutingRule
from fleet.pages import forms
from fleet.pages.destination_status import statuses
from fleet.pages.editor import announce
from fleet.serializers.destinations import ApiKey
from fleet.serializers.endpoints import DrainSerializer
from fleet.serializers.routing import RuleSerializer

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


class BackendSerializer(RuleSerializer):
    """A routing rule that also creates its destination, and may set that one's API key."""

    api_key = ApiKey()

    def create(self, validated_data: dict[str, Any]) -> RoutingRule:
        api_key = validated_data.pop("encrypted_api_key", "")
        rule = super().create(validated_data)
        if api_key:
            rule.destination.encrypted_api_key = api_key
            rule.destination.save()
        return rule


class FleetPage(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return self._render(forms.from_stored(_INPUTS, {}))

    def post(self, request: HttpRequest) -> HttpResponse:
        with config_transaction():
            serializer = BackendSerializer(data=forms.payload(_INPUTS, request.POST))
            rule = serializer.save() if serializer.is_valid() else None
        if rule is None:
            return self._render(forms.from_posted(_INPUTS, request.POST, serializer.errors))
        announce(request, f"Requests for {rule.model_alias} now go to {rule.destination}.")
        return self._added(rule)

    def _added(self, rule: RoutingRule) -> HttpResponse:
        return redirect("fleet")

    def _render(self, fields: list[forms.BoundInput]) -> HttpResponse:
        found = statuses(Destination.objects.order_by("name"))
        context = {"section": "fleet", "fields": fields, "statuses": found}
        polled = "HX-Request" in self.request.headers
        return render(self.request, f"backends/{'_list' if polled else 'fleet'}.html", context)


class AddEnginePage(FleetPage):
    """The same form under Models, which leads on to the model's page."""

    def _added(self, rule: RoutingRule) -> HttpResponse:
        return redirect("model", rule.model_alias_id)

    def _render(self, fields: list[forms.BoundInput]) -> HttpResponse:
        return render(self.request, "models/add.html", {"section": "models", "fields": fields})


@require_POST
def drain(request: HttpRequest, endpoint_id: str) -> HttpResponse:
    serializer = DrainSerializer(find_endpoint(endpoint_id), {"draining": "drain" in request.POST})
    serializer.is_valid(raise_exception=True)
    with config_transaction():
        endpoint = serializer.save()
    outcome = "gets no new requests" if endpoint.draining else "takes requests again"
    announce(request, f"{endpoint.url} {outcome}.")
    return redirect("fleet")
