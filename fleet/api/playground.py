"""/playground: a chat turn, or sample traffic, through a gateway under a dev key's grant."""

import time
from collections.abc import AsyncIterator, Iterable
from math import inf
from typing import Any

import msgspec
from django.http import HttpRequest, StreamingHttpResponse
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from bus.catalog import DevKey, Skills
from fleet import models
from fleet.catalog import publish as catalog
from fleet.clients.gateway import configured_gateway_url
from fleet.playground import samples
from fleet.playground.chat import Caller, Event
from fleet.serializers.fields import DevKeyId, Name, Strict
from gateway.request import MAX_MODEL_LENGTH
from gateway.routing.rules import RoutingTable

MAX_MESSAGES = 500

_NDJSON = "application/x-ndjson"


def gateway_url(request: HttpRequest | Request) -> str:
    """Under `up`, the socket that this request came in on: never the Host, which clients choose."""
    if configured := configured_gateway_url():
        return configured
    host, port = request.META["SERVER_NAME"], request.META["SERVER_PORT"]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _unexpired(key: models.DevKey) -> None:
    if key.expired:
        raise serializers.ValidationError("This key has expired.")


class MessageSerializer(Strict):
    role = serializers.ChoiceField(["system", "user", "assistant"])
    content = serializers.CharField(allow_blank=True, trim_whitespace=False)


class TurnSerializer(Strict):
    dev_key = DevKeyId(validators=[_unexpired])
    model = Name(max_length=MAX_MODEL_LENGTH)
    messages = serializers.ListSerializer[Any](
        child=MessageSerializer(), allow_empty=False, max_length=MAX_MESSAGES
    )
    max_tokens = serializers.IntegerField(min_value=1, max_value=32_768, default=128)
    cache = serializers.BooleanField(default=True, help_text="False turns both skills off.")


class ChatView(APIView):
    @extend_schema(
        request=TurnSerializer,
        responses={(200, _NDJSON): OpenApiResponse(str, "`text` lines, then `done` or `error`.")},
    )
    def post(self, request: Request) -> StreamingHttpResponse:
        """Streams a reply, then its cached tokens and time to first token. No text is stored."""
        turn = TurnSerializer(data=request.data)
        turn.is_valid(raise_exception=True)
        fields = dict(turn.validated_data)
        key = catalog.wire_key(fields.pop("dev_key"))
        if not fields.pop("cache"):
            key = msgspec.structs.replace(key, skills=Skills(False, False))
        caller = Caller(gateway_url(request), key, "ace-fleet-playground")
        # Greedy, so that a turn with the cache and one without can be compared word for word.
        lines = _as_lines(caller.chat(fields | {"temperature": 0}))
        return StreamingHttpResponse(lines, _NDJSON, headers={"X-Accel-Buffering": "no"})


async def _as_lines(events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
    async for event in events:
        yield msgspec.json.encode(event) + b"\n"


class SamplesSerializer(Strict):
    dev_key = DevKeyId(required=False, validators=[_unexpired])
    model = Name(max_length=MAX_MODEL_LENGTH, required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """What is left out is chosen: a key with both skills and no limit, and its first alias."""
        published = catalog.build()
        usable = [key for key in published.keys if (key.expires_at or inf) > time.time()]
        chosen = [catalog.wire_key(attrs["dev_key"])] if "dev_key" in attrs else usable
        if not chosen:
            raise serializers.ValidationError({"dev_key": "Create a dev key first."})
        routing_table = RoutingTable(published)
        for key in _best_first(chosen):
            aliases = (alias.replace("*", "sample") for alias in routing_table.aliases(key))
            if model := attrs.get("model") or next(aliases, None):
                return {"key": key, "model": model}
        problem = "No alias is routed for this key. Add a backend, or deploy a model."
        raise serializers.ValidationError({"model": problem})


def _best_first(keys: Iterable[DevKey]) -> list[DevKey]:
    def drawbacks(key: DevKey) -> tuple[bool, ...]:
        return key.skills != Skills(), bool(key.rpm or key.tpm)

    return sorted(keys, key=drawbacks)


class SampleProgressSerializer(Strict):
    state = serializers.CharField(help_text="idle, running, done or failed")
    detail = serializers.CharField()
    model = serializers.CharField()
    sent = serializers.IntegerField()
    total = serializers.IntegerField()
    prompt_tokens = serializers.IntegerField()
    cached_tokens = serializers.IntegerField()


class SamplesView(APIView):
    @extend_schema(responses=SampleProgressSerializer)
    def get(self, request: Request) -> Response:
        """How the latest run of sample traffic is going."""
        return Response(SampleProgressSerializer(samples.progress()).data)

    @extend_schema(request=SamplesSerializer, responses={202: SampleProgressSerializer})
    def post(self, request: Request) -> Response:
        """Sends a few generated conversations, one request at a time."""
        asked = SamplesSerializer(data=request.data)
        asked.is_valid(raise_exception=True)
        started = samples.start(gateway_url(request), **asked.validated_data)
        return Response(SampleProgressSerializer(started).data, status=202)
