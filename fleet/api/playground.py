"""/playground: a chat turn, or sample traffic, through a gateway under a dev key's grant."""

from collections.abc import AsyncIterator

import msgspec
from django.http import StreamingHttpResponse
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from bus.catalog import Skills
from fleet.catalog.publish import catalog_key
from fleet.clients.gateway import gateway_url
from fleet.playground import samples
from fleet.playground.chat import Caller, Event
from fleet.serializers.fields import validated
from fleet.serializers.playground import SampleProgressSerializer, SamplesSerializer, TurnSerializer

_NDJSON = "application/x-ndjson"


class ChatView(APIView):
    @extend_schema(
        request=TurnSerializer,
        responses={(200, _NDJSON): OpenApiResponse(str, "`text` lines, then `done` or `error`.")},
    )
    def post(self, request: Request) -> StreamingHttpResponse:
        """Streams a reply, then its cached tokens and time to first token. No text is stored."""
        turn = validated(TurnSerializer(data=request.data))
        fields = dict(turn.validated_data)
        key = catalog_key(fields.pop("dev_key"))
        comparison = not fields.pop("cache")
        if comparison:
            key = msgspec.structs.replace(key, skills=Skills(False, False))
        caller = Caller(gateway_url(request), key, "ace-fleet-playground", comparison)
        # Greedy, so that a turn with the cache and one without can be compared word for word.
        lines = _as_lines(caller.chat(fields | {"temperature": 0}))
        return StreamingHttpResponse(lines, _NDJSON, headers={"X-Accel-Buffering": "no"})


async def _as_lines(events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
    async for event in events:
        yield msgspec.json.encode(event) + b"\n"


class SamplesView(APIView):
    @extend_schema(responses=SampleProgressSerializer)
    def get(self, request: Request) -> Response:
        """How the latest run of sample traffic is going."""
        return Response(SampleProgressSerializer(samples.progress()).data)

    @extend_schema(request=SamplesSerializer, responses={202: SampleProgressSerializer})
    def post(self, request: Request) -> Response:
        """Sends a few generated conversations, one request at a time."""
        asked = validated(SamplesSerializer(data=request.data))
        started = samples.start(gateway_url(request), **asked.validated_data)
        return Response(SampleProgressSerializer(started).data, status=202)
