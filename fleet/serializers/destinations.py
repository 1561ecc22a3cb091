"""Destinations, and their encrypted API keys and headers."""

from typing import Any, get_args

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from bus.catalog import MediaUrls, TenantMark
from fleet.catalog.removal import delete_orphaned_drains
from fleet.clients.bus import fleet_secret
from fleet.endpoints.engine_kinds import ENGINES
from fleet.endpoints.url_secrets import missing_secrets, set_endpoints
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
from gateway.upstream.headers import checked_headers
from gateway.upstream.url import without_secrets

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


@extend_schema_field({"type": "object", "additionalProperties": {"type": "string"}})
class Headers(serializers.Field[Any, Any, Any, Any]):
    """Values by name, or lines of `Name: value`. They are encrypted, and never read back."""

    def __init__(self) -> None:
        super().__init__(
            source="encrypted_headers", write_only=True, required=False, allow_null=True
        )

    def run_validation(self, data: Any = serializers.empty) -> str:
        return fleet_secret().encrypt_mapping(super().run_validation(data) or {})

    def to_internal_value(self, data: Any) -> dict[str, str]:
        if isinstance(data, str):
            lines = [
                line.partition(":") for line in data.lstrip("\ufeff").split("\n") if line.strip()
            ]
            if not all(colon for _, colon, _ in lines):
                raise serializers.ValidationError("Write each header on a line, as Name: value.")
            data = {name: value for name, _, value in lines}
            if len(data) < len(lines):
                raise serializers.ValidationError("A header is given twice. Keep one.")
        if not (isinstance(data, dict) and all(type(each) in (str, int) for each in data.values())):
            raise serializers.ValidationError('Give names and texts, such as {"X-Title": "Acme"}.')
        try:
            return checked_headers({str(name): str(value) for name, value in data.items()})
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from None


class DestinationSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = unique_name(Destination)
    endpoints = Distinct(child=EndpointURL(), max_length=MAX_ENDPOINTS)
    engine = Choice(ENGINES)
    api_key = ApiKey()
    has_api_key = serializers.BooleanField(read_only=True)
    headers = Headers()
    has_headers = serializers.BooleanField(read_only=True)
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
        if len(set(map(without_secrets, endpoints))) < len(endpoints):
            problem = "Two of these differ only in a secret. Give each a destination of its own."
            raise serializers.ValidationError(problem)
        return endpoints

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.instance and self.instance.hosted:
            for name in attrs.keys() - HOSTED_FIELDS:
                if attrs[name] != getattr(self.instance, name):
                    field = name.removeprefix("encrypted_")
                    raise serializers.ValidationError({field: "Its deployment decides this."})
        return attrs

    def find_warnings(self, saved: Destination) -> list[str]:
        return too_few_tokens(self.validated_data) + missing_secrets(saved)

    def create(self, validated_data: dict[str, Any]) -> Destination:
        return self.update(Destination(), validated_data)

    def update(self, instance: Destination, validated_data: dict[str, Any]) -> Destination:
        before = instance.endpoints
        set_endpoints(instance, validated_data.pop("endpoints", before))
        stored, given = instance.encrypted_headers, validated_data.get("encrypted_headers", "")
        if given and fleet_secret().decrypt_mapping(given) == fleet_secret().decrypt_mapping(
            stored
        ):
            del validated_data["encrypted_headers"]  # encrypted anew, they would seem changed
        super().update(instance, validated_data)
        delete_orphaned_drains(before)
        return instance
