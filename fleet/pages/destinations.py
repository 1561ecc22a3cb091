"""The pages of destinations."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.endpoints.engine_kinds import ENGINES
from fleet.models import Destination
from fleet.pages.destination_status import statuses
from fleet.pages.editor import Editor
from fleet.pages.forms import Form, Input
from fleet.pages.listing import page_of
from fleet.serializers.checks import different_models
from fleet.serializers.destinations import DestinationSerializer

_OUTSIDE = (
    Input("name", "Name", placeholder="vllm-primary-cluster", required=True),
    Input(
        "endpoints",
        "Endpoints",
        "One URL a line, with or without /v1. All must serve the same model.",
        "lines",
        placeholder="http://gpu-1:8000",
        required=True,
    ),
    Input(
        "engine",
        "Engine",
        "Or the cloud. Decides what a request may hold.",
        "select",
        choices=ENGINES,
    ),
    Input(
        "kv_capacity_tokens",
        "KV capacity",
        "Tokens that each endpoint can cache. Left blank, it is learned from traffic.",
        "number",
    ),
    Input(
        "api_key",
        "API key",
        "Sent to the endpoints. Stored encrypted, never shown.",
        "secret",
        replaces="encrypted_api_key",
    ),
)
HEADERS = Input(
    "headers",
    "Headers",
    "One a line, sent with every request. Stored encrypted, never shown.",
    "secrets",
    placeholder="OpenAI-Project: proj_abc",
    replaces="encrypted_headers",
)
_FORGET_KEY = Input(
    "forget_key",
    "Remove the stored key",
    "A blank field keeps it.",
    "checkbox",
    replaces="encrypted_api_key",
)
_FORGET_HEADERS = Input(
    "forget_headers",
    "Remove the stored headers",
    "A blank field keeps them.",
    "checkbox",
    replaces="encrypted_headers",
)
_ANY_DESTINATION = (
    Input(
        "max_in_flight",
        "Requests in flight",
        "The most that each endpoint is sent at once. Left blank, it is learned from traffic.",
        "number",
    ),
    Input(
        "max_queue_seconds",
        "Longest wait in the queue",
        "In seconds. Then a request that waits for cache room is sent anyway, and one that "
        "waits for a place gets 429.",
        "number",
        placeholder="240",
    ),
    Input(
        "media_urls",
        "Media URLs",
        "Where the engine may fetch a request's images, sounds and videos. Local paths are "
        "always refused.",
        "select",
        choices={
            "none": "None: only data: URLs",
            "public": "Public https addresses",
            "any": "Any web address, private ones too",
        },
    ),
    Input(
        "tenant_mark",
        "Tenant mark",
        "With several tenants, a short mark at the start of each prompt keeps their caches apart.",
        "select",
        choices={
            "auto": "Where the engine takes no cache salt",
            "always": "Always: this server ignores the salt",
            "never": "Never: without a salt, tenants share the cache",
        },
    ),
    Input(
        "allowed_fields",
        "Allowed fields",
        "Request fields that steer an engine's internals are refused unless listed here, "
        "one a line.",
        "lines",
        placeholder="chat_template",
    ),
)


def index(request: HttpRequest) -> HttpResponse:
    page = page_of(request, Destination.objects.order_by("name"))
    shown = statuses(Destination.objects.filter(pk__in=[d.pk for d in page]).order_by("name"))
    context = {"section": "destinations", "page": page, "statuses": shown}
    return render(request, "destinations/index.html", context)


class DestinationEditor(Editor):
    noun = "destination"
    section = "destinations"
    objects = Destination.objects.all()
    serializer = DestinationSerializer
    template = "destinations/form.html"
    removal_effect = "Running requests finish. The engines themselves are not touched."

    def inputs(self, target: Destination | None) -> list[Input]:
        if target and target.hosted:
            return [*_ANY_DESTINATION]
        return [
            *_OUTSIDE,
            *([_FORGET_KEY] if target and target.has_api_key else []),
            HEADERS,
            *([_FORGET_HEADERS] if target and target.has_headers else []),
            *_ANY_DESTINATION,
        ]

    def payload(self, target: Destination | None, form: Form) -> dict[str, object]:
        body = super().payload(target, form)
        if body.pop(_FORGET_KEY.name, None):
            body.setdefault("api_key", None)
        if body.pop(_FORGET_HEADERS.name, None):
            body.setdefault("headers", None)
        return body

    def warnings(self, target: Destination | None, change: dict[str, Any]) -> list[str]:
        stored, urls = target or Destination(), change.get("endpoints", [])
        if len(urls) < 2 or set(urls) <= set(stored.endpoints):
            return []
        return different_models(urls, vars(stored) | change)

    def context(self, target: Destination | None) -> dict[str, Any]:
        return {"status": statuses(self.objects.filter(pk=target.pk))[0]} if target else {}
