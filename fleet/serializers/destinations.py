"""Destinations, and their encrypted API keys."""

from typing import Any, get_args

from rest_framework import serializers

from bus.catalog import MediaUrls, TenantMark
from fleet.catalog.removal import delete_orphaned_drains
from fleet.clients.bus import fleet_secret
from fleet.endpoints.engine_kinds import ENGINES
from fleet.models import Destination
from fleet.serializers.fields import (
    Choice,
    Distinct,
    EndpointURL,
    Limit,
    Name,
    Seconds,
    Strict,
    unique_name,
)
from fleet.serializers.options import too_few_tokens

MAX_ENDPOINTS = 256
# What can be changed on a deployment's destination.
HOSTED_FIELDS = (
    "allowed_fields",
    "max_in_flight",
    "max_queue_seconds",
    "media_urls",
    "tenant_mark",
)


class ApiKey(serializers.RegexField):
    """An engine's key. It is encrypted as it is validated, and never read back."""

    def __init__(self) -> None:
        super().__init__(
            r"^[ -~]*\Z",
            source="encrypted_api_key",
            max_length=8192,
            write_only=True,
            required=False,
            allow_blank=True,
            allow_null=True,
            error_messages={"invalid": "It is sent as a header, so it must be one line of ASCII."},
        )

    def run_validation(self, data: Any = serializers.empty) -> str:
        api_key = super().run_validation(data)
        return fleet_secret().encrypt(api_key) if api_key else ""


class DestinationSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = unique_name(Destination)
    endpoints = Distinct(child=EndpointURL(), max_length=MAX_ENDPOINTS)
    engine = Choice(ENGINES)
    api_key = ApiKey()
    has_api_key = serializers.BooleanField(read_only=True)
    kv_capacity_tokens = Limit()
    allowed_fields = Distinct(child=Name(), max_length=64, required=False)
    max_in_flight = Limit()
    max_queue_seconds = Seconds()
    media_urls = Choice(get_args(MediaUrls))
    tenant_mark = Choice(get_args(TenantMark))
    hosted = serializers.BooleanField(read_only=True)
    created_at = serializers.DateTimeField(read_only=True)

    def validate_endpoints(self, endpoints: list[str]) -> list[str]:
        if not endpoints and not (self.instance and self.instance.hosted):
            raise serializers.ValidationError("Give at least one URL.")
        return endpoints

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.instance and self.instance.hosted:
            for name in attrs.keys() - HOSTED_FIELDS:
                if attrs[name] != getattr(self.instance, name):
                    field = name.removeprefix("encrypted_")
                    raise serializers.ValidationError({field: "Its deployment decides this."})
        return attrs

    def find_warnings(self, saved: Destination) -> list[str]:
        return too_few_tokens(self.validated_data)

    def create(self, validated_data: dict[str, Any]) -> Destination:
        return Destination.objects.create(**validated_data)

    def update(self, instance: Destination, validated_data: dict[str, Any]) -> Destination:
        before = instance.endpoints
        super().update(instance, validated_data)
        delete_orphaned_drains(before)
        return instance
