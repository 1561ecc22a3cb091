"""The input and result of a connection test, and of a route preview."""

import asyncio
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from drf_spectacular.utils import extend_schema_serializer
from rest_framework import serializers

from bus.catalog import Catalog, Destination
from fleet.catalog.publish import build_catalog, catalog_key
from fleet.clients.bus import fleet_secret
from fleet.endpoints.connection_test import Finding, examine, listed_models
from fleet.endpoints.engine_kinds import ENGINES
from fleet.endpoints.route_preview import Preview, preview
from fleet.endpoints.status import Presence
from fleet.serializers.destinations import ApiKey, Headers
from fleet.serializers.fields import Choice, DevKeyId, EndpointURL, Name, Strict
from fleet.serializers.warnings import listed
from gateway.endpoints.discovery import Address, addresses
from gateway.request import MAX_MODEL_LENGTH

_CONNECTION_FIELDS = ("engine", "encrypted_api_key", "encrypted_headers", "encrypted_queries")


def _texts() -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField())


class ConnectionTestSerializer(Strict):
    endpoint = EndpointURL()
    api_key = ApiKey()
    headers = Headers()
    engine = Choice(ENGINES)

    def run(self) -> Finding:
        """Tests the endpoint with the credentials that a gateway would send to it."""
        [address] = _addresses([self.validated_data["endpoint"]], self.validated_data)
        return asyncio.run(examine(address))


def different_models(urls: list[str], settings: Mapping[str, Any]) -> list[str]:
    """Asks the endpoints of one destination what they serve, and warns if two share no model."""
    answers = _ask_for_models(urls, settings)
    for (first, its_models), (second, other_models) in combinations(answers, 2):
        if its_models.isdisjoint(other_models):
            return [
                f"{first} serves {listed(sorted(its_models))}, but {second} serves "
                f"{listed(sorted(other_models))}. A request could go to either."
            ]
    return []


def unlisted_model(url: str, settings: Mapping[str, Any], model: str) -> list[str]:
    """Asks the endpoint what it serves, and warns if that is not `model`."""
    return [
        f"{shown} does not list the model “{model}”, only {listed(sorted(names))}."
        for shown, names in _ask_for_models([url], settings)
        if names.isdisjoint({model, f"{model}:latest"})  # Ollama lists each name with its tag
    ]


def _ask_for_models(urls: list[str], settings: Mapping[str, Any]) -> list[tuple[str, set[str]]]:
    """Each endpoint that lists any models, with their names."""
    asked = _addresses(urls, settings)

    async def ask() -> list[set[str]]:
        return await asyncio.gather(*map(listed_models, asked))

    answers = zip(asked, asyncio.run(ask()), strict=True)
    return [(address.url, names) for address, names in answers if names]


def _addresses(urls: list[str], settings: Mapping[str, Any]) -> list[Address]:
    """`settings` are fields of a destination's model."""
    given = {name: settings[name] for name in _CONNECTION_FIELDS if name in settings}
    destination = Destination(name="", endpoints=tuple(urls), **given)
    return list(addresses(Catalog(destinations=(destination,)), (), {}, fleet_secret()))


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


class PreviewQuerySerializer(Strict):
    dev_key = DevKeyId()
    model = Name(max_length=MAX_MODEL_LENGTH)

    def run(self) -> Preview:
        key = catalog_key(self.validated_data["dev_key"])
        model = self.validated_data["model"]
        return preview(build_catalog(), key, model, Presence.now())


@extend_schema_serializer(component_name="Step")
class RouteChoiceSerializer(Strict):
    rule = serializers.IntegerField()
    destination = serializers.CharField()
    upstream_model = serializers.CharField()
    priority = serializers.IntegerField()
    share = serializers.FloatField(help_text="Of conversations, now. 0 for a fallback.")
    endpoints = _texts()


class PreviewSerializer(Strict):
    model_alias = serializers.CharField()
    steps = RouteChoiceSerializer(many=True)
    refusal = serializers.CharField(help_text="What the gateway would answer instead.")
