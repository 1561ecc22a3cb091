"""/destinations/test and /routing_rules/preview: two questions that change nothing."""

import asyncio

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from bus import catalog as wire
from fleet.api.destinations import ApiKey
from fleet.catalog import publish as catalog
from fleet.clients.bus import fleet_secret
from fleet.endpoints.connection_test import Finding, examine
from fleet.endpoints.route_preview import Preview, preview
from fleet.endpoints.status import Presence, endpoints
from fleet.serializers.fields import DevKeyId, EndpointURL, Name, Strict
from gateway.endpoints.discovery import addresses
from gateway.request import MAX_MODEL_LENGTH


def _texts() -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField())


class ConnectionTestSerializer(Strict):
    endpoint = EndpointURL()
    api_key = ApiKey()

    def run(self) -> Finding:
        """With the credential that a gateway would send to such a destination."""
        destination = wire.Destination(
            name="",
            endpoints=(self.validated_data["endpoint"],),
            encrypted_api_key=self.validated_data.get("encrypted_api_key", ""),
        )
        [address] = addresses(wire.Catalog(destinations=(destination,)), (), {}, fleet_secret())
        return asyncio.run(examine(address))


class FindingSerializer(Strict):
    endpoint = serializers.CharField()
    connected = serializers.BooleanField()
    detail = serializers.CharField(help_text="Why it is not connected.")
    engine = serializers.CharField()
    models = _texts()
    max_model_len = serializers.IntegerField(allow_null=True)
    kv_capacity_tokens = serializers.IntegerField(allow_null=True)
    reuses_prefix = serializers.BooleanField(allow_null=True)
    missing_flags = _texts()
    advice = _texts()


class ConnectionTestView(APIView):
    @extend_schema(request=ConnectionTestSerializer, responses=FindingSerializer)
    def post(self, request: Request) -> Response:
        """Finds an endpoint's engine, models and missing flags. Nothing is stored."""
        test = ConnectionTestSerializer(data=request.data)
        test.is_valid(raise_exception=True)
        return Response(FindingSerializer(test.run()).data)


class PreviewQuerySerializer(Strict):
    dev_key = DevKeyId()
    model = Name(max_length=MAX_MODEL_LENGTH)

    def run(self) -> Preview:
        key = catalog.wire_key(self.validated_data["dev_key"])
        model = self.validated_data["model"]
        return preview(catalog.build(), key, model, endpoints(Presence.now()))


class StepSerializer(Strict):
    rule = serializers.IntegerField()
    destination = serializers.CharField()
    upstream_model = serializers.CharField()
    priority = serializers.IntegerField()
    share = serializers.FloatField(help_text="Of conversations, now. 0 for a fallback.")
    endpoints = _texts()


class PreviewSerializer(Strict):
    model_alias = serializers.CharField()
    steps = StepSerializer(many=True)
    refusal = serializers.CharField(help_text="What the gateway would answer instead.")


class PreviewView(APIView):
    @extend_schema(parameters=[PreviewQuerySerializer], responses=PreviewSerializer)
    def get(self, request: Request) -> Response:
        """Where this key's request for this model would go, fallbacks included."""
        query = PreviewQuerySerializer(data=request.query_params)
        query.is_valid(raise_exception=True)
        return Response(PreviewSerializer(query.run()).data)
