"""Settings → Custom OSS Fleet: add a backend in one step, watch its health, and drain it."""

from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views import View
from django.views.decorators.http import require_POST

from fleet.api.destinations import ApiKey
from fleet.api.endpoints import DrainSerializer, find_endpoint
from fleet.api.routing import RuleSerializer
from fleet.catalog import changing
from fleet.engines import ENGINES, caveats
from fleet.models import Destination, RoutingRule
from fleet.pages import forms
from fleet.pages.editor import announce
from fleet.status import Endpoint, Presence, Replica, endpoints, replicas

_INPUTS = (
    forms.Input(
        "destination",
        "Name",
        "Use a name again to add a replica.",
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
    """A rule that brings its destination with it, and may give that an API key."""

    api_key = ApiKey()

    def create(self, validated_data: dict[str, Any]) -> RoutingRule:
        api_key = validated_data.pop("encrypted_api_key", "")
        rule = super().create(validated_data)
        if api_key:
            rule.destination.encrypted_api_key = api_key
            rule.destination.save()
        return rule


@dataclass(frozen=True)
class Backend:
    """A destination, with all that pages show of how it is doing."""

    destination: Destination
    endpoints: list[Endpoint]
    waiting: list[Replica]  # hosted engines that have no address yet

    @property
    def engines(self) -> set[str]:
        return {endpoint.engine for endpoint in self.endpoints} or {self.destination.engine}

    @property
    def engine_title(self) -> str:
        titles = sorted(ENGINES.get(name, name) for name in self.engines - {"auto"})
        return ", ".join(titles) or "Not yet detected"

    @property
    def healthy(self) -> int:
        return sum(endpoint.healthy for endpoint in self.endpoints)

    @property
    def state(self) -> str:
        if not self.healthy:
            return "down"
        return "healthy" if self.healthy == len(self.endpoints) else "degraded"

    @property
    def caveats(self) -> list[tuple[str, str]]:
        return caveats(self.engines)


def backends(destinations: QuerySet[Destination]) -> list[Backend]:
    presence = Presence.now()
    known = endpoints(presence)
    related = destinations.select_related("deployment").prefetch_related("rules__model_alias")
    return [
        Backend(
            each,
            [endpoint for endpoint in known if endpoint.destination == each.name],
            [r for r in replicas(each.deployment, presence) if not r.url] if each.hosted else [],
        )
        for each in related
    ]


class FleetPage(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return self._render(forms.from_stored(_INPUTS, {}))

    def post(self, request: HttpRequest) -> HttpResponse:
        with changing():
            serializer = BackendSerializer(data=forms.payload(_INPUTS, request.POST))
            rule = serializer.save() if serializer.is_valid() else None
        if rule is None:
            return self._render(forms.from_posted(_INPUTS, request.POST, serializer.errors))
        announce(request, f"Requests for {rule.model_alias} now go to {rule.destination}.")
        return redirect("fleet")

    def _render(self, fields: list[forms.Filled]) -> HttpResponse:
        found = backends(Destination.objects.order_by("name"))
        context = {"section": "fleet", "fields": fields, "backends": found}
        polled = "HX-Request" in self.request.headers
        return render(self.request, f"backends/{'_list' if polled else 'fleet'}.html", context)


@require_POST
def drain(request: HttpRequest, endpoint_id: str) -> HttpResponse:
    serializer = DrainSerializer(find_endpoint(endpoint_id), {"draining": "drain" in request.POST})
    serializer.is_valid(raise_exception=True)
    with changing():
        endpoint = serializer.save()
    outcome = "gets no new requests" if endpoint.draining else "takes requests again"
    announce(request, f"{endpoint.url} {outcome}.")
    return redirect("fleet")
