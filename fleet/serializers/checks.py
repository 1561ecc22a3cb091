"""The input and result of a connection test, and of a route preview."""

import asyncio
from itertools import combinations

from drf_spectacular.utils import extend_schema_serializer
from rest_framework import serializers

from bus.catalog import Catalog, Destination
from fleet.catalog.publish import build_catalog, catalog_key
from fleet.clients.bus import fleet_secret
from fleet.endpoints.connection_test import Finding, examine, listed_models
from fleet.endpoints.route_preview import Preview, preview
from fleet.endpoints.status import Presence, endpoints
from fleet.serializers.destinations import ApiKey
from fleet.serializers.fields import DevKeyId, EndpointURL, Name, Strict
from fleet.serializers.warnings import listed
from gateway.endpoints.discovery import Address, addresses
from gateway.request import MAX_MODEL_LENGTH


def _texts() -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField())


class ConnectionTestSerializer(Strict):
    endpoint = EndpointURL()
    api_key = ApiKey()

    def run(self) -> Finding:
        """Tests the endpoint with the credential that a gateway would send to it."""
        api_key = self.validated_data.get("encrypted_api_key", "")
        [address] = _addresses([self.validated_data["endpoint"]], api_key)
        return asyncio.run(examine(address))


def different_models(urls: list[str], encrypted_api_key: str) -> list[str]:
    """Asks the endpoints of one destination what they serve, and warns if two share no model."""
    answers = _ask_for_models(urls, encrypted_api_key)
    for (first, its_models), (second, other_models) in combinations(answers, 2):
        if its_models.isdisjoint(other_models):
            return [
                f"{first} serves {listed(sorted(its_models))}, but {second} serves "
                f"{listed(sorted(other_models))}. A request could go to either."
            ]
    return []


def unlisted_model(url: str, encrypted_api_key: str, model: str) -> list[str]:
    """Asks the endpoint what it serves, and warns if that is not `model`."""
    return [
        f"{url} does not list the model “{model}”, only {listed(sorted(names))}."
        for _, names in _ask_for_models([url], encrypted_api_key)
        if names.isdisjoint({model, f"{model}:latest"})  # Ollama lists each name with its tag
    ]


def _ask_for_models(urls: list[str], encrypted_api_key: str) -> list[tuple[str, set[str]]]:
    """Each endpoint that lists any models, with their names."""

    async def ask() -> list[set[str]]:
        return await asyncio.gather(*map(listed_models, _addresses(urls, encrypted_api_key)))

    return [(url, names) for url, names in zip(urls, asyncio.run(ask()), strict=True) if names]


def _addresses(urls: list[str], encrypted_api_key: str) -> list[Address]:
    destination = Destination(name="", endpoints=tuple(urls), encrypted_api_key=encrypted_api_key)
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
        return preview(build_catalog(), key, model, endpoints(Presence.now()))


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
