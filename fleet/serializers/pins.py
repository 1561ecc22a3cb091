"""Pins, with their status on each endpoint."""

from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any

from django.utils import timezone
from drf_spectacular.utils import extend_schema_serializer
from rest_framework import serializers
from rest_framework.exceptions import APIException

from fleet.catalog.publish import config_transaction
from fleet.catalog.removal import remove
from fleet.clients.bus import fleet_secret
from fleet.endpoints.status import Presence
from fleet.models import CopyState, ModelAlias, Pin, Tenant
from fleet.models.tenants import DEFAULT_TENANT
from fleet.pins import prefix
from fleet.pins.copies import PINS
from fleet.pins.status import STATUSES, PinStatus, wait_until_warm
from fleet.pins.targets import PinTargets
from fleet.serializers.fields import Name, Strict
from fleet.serializers.warnings import tenant_without_keys
from gateway.errors import BadRequest

MAX_PINS = 200
MAX_TTL_SECONDS = 10 * 365 * 86_400

_OBJECTS = "Give a JSON list of objects, as in a chat request."
_IMMUTABLE = "A pin keeps its alias, tenant and text. Create another, then delete this one."


class Refused(APIException):
    status_code = 409


class Objects(serializers.ListField):
    """JSON objects, left as they were sent."""

    child = serializers.DictField()

    def __init__(self, **options: Any) -> None:
        super().__init__(write_only=True, error_messages={"not_a_list": _OBJECTS}, **options)

    def run_child_validation(self, data: list[Any]) -> list[Any]:
        if not all(isinstance(each, Mapping) for each in data):
            raise serializers.ValidationError(_OBJECTS)
        return data


@extend_schema_serializer(component_name="Held")
class EndpointPinStatusSerializer(Strict):
    url = serializers.CharField()
    destination = serializers.CharField()
    status = serializers.ChoiceField(STATUSES)
    tokens = serializers.IntegerField(allow_null=True)
    detail = serializers.CharField()


class PinSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name(required=False, allow_blank=True)
    model_alias = Name()
    tenant = Name(required=False)
    messages = Objects(allow_empty=False, help_text="Stored encrypted, and never shown again.")
    tools = Objects(required=False, allow_null=True)
    ttl_seconds = serializers.IntegerField(
        min_value=1, max_value=MAX_TTL_SECONDS, required=False, allow_null=True
    )
    message_count = serializers.IntegerField(read_only=True)
    tool_count = serializers.IntegerField(read_only=True)
    expires_at = serializers.DateTimeField(read_only=True, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)
    status = serializers.ChoiceField(STATUSES, source="pin_status.status", read_only=True)
    detail = serializers.CharField(source="pin_status.detail", read_only=True)
    guaranteed = serializers.BooleanField(source="pin_status.guaranteed", read_only=True)
    tokens = serializers.IntegerField(source="pin_status.tokens", read_only=True, allow_null=True)
    endpoints = EndpointPinStatusSerializer(
        source="pin_status.endpoints", many=True, read_only=True
    )

    _is_new = False

    @cached_property
    def targets(self) -> PinTargets:
        return PinTargets(Presence.now())

    def to_representation(self, instance: Pin) -> dict[str, Any]:
        related = {"model_alias": instance.model_alias, "tenant": instance.tenant}
        pin_status = PinStatus.of(instance, self.targets)
        return super().to_representation(vars(instance) | related | {"pin_status": pin_status})

    def validate_model_alias(self, name: str) -> str:
        if not ModelAlias.objects.filter(name=name).exists():
            raise serializers.ValidationError(f"No alias is named “{name}”. Add a rule for it.")
        return name

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.instance:
            return self._validate_update(attrs)
        try:
            text = prefix.encoded(attrs["messages"], attrs.get("tools") or [])
        except BadRequest as error:
            raise serializers.ValidationError({error.param or "messages": error.message}) from None
        return {"tenant": DEFAULT_TENANT} | attrs | {"text": text}

    def _validate_update(self, attrs: dict[str, Any]) -> dict[str, Any]:
        for name in ("model_alias", "tenant", "messages", "tools"):
            if name in attrs and attrs[name] != str(getattr(self.instance, name, "")):
                raise serializers.ValidationError({str(name): _IMMUTABLE})
        return attrs

    def create(self, validated_data: dict[str, Any]) -> Pin:
        """Creating a pin that already exists renews it, by default for the lifetime that it has."""
        identity = {
            "model_alias": ModelAlias.objects.get(name=validated_data["model_alias"]),
            "tenant": Tenant.named(validated_data["tenant"]),
            "fingerprint": prefix.fingerprint(validated_data["text"]),
        }
        if same := PINS.filter(**identity).first():
            if self.context.get("create_only"):
                problem = f"This text is already pinned for this alias and tenant, as {same}."
                raise serializers.ValidationError({"messages": [f"{problem} Edit that one."]})
            return self.update(same, {"ttl_seconds": same.ttl_seconds} | validated_data)
        if Pin.objects.count() >= MAX_PINS:
            raise Refused(f"A fleet has at most {MAX_PINS} pins. Delete one first.")
        self._is_new = True
        pin = Pin(
            **identity,
            encrypted_prefix=fleet_secret().encrypt(validated_data["text"]),
            message_count=len(validated_data["messages"]),
            tool_count=len(validated_data.get("tools") or []),
        )
        return self.update(pin, validated_data)

    def update(self, instance: Pin, validated_data: dict[str, Any]) -> Pin:
        """`ttl_seconds` counts from this update."""
        instance.name = validated_data.get("name", instance.name)
        if "ttl_seconds" in validated_data:
            ttl = instance.ttl_seconds = validated_data["ttl_seconds"]
            instance.expires_at = timezone.now() + timedelta(seconds=ttl) if ttl else None
        instance.save()
        return instance

    def find_warnings(self, saved: Pin) -> list[str]:
        if "messages" not in self.validated_data or saved.tenant.name == DEFAULT_TENANT:
            return []
        return tenant_without_keys(saved.tenant, "no request will reuse this pin")

    def confirm(self) -> PinStatus:
        """Waits for the engines, so call it outside the transaction. Deletes a refused new pin."""
        assert isinstance(self.instance, Pin)
        pin_status = wait_until_warm(self.instance.pk)
        if pin_status.status == CopyState.REFUSED and self._is_new:
            with config_transaction():
                remove(self.instance)
            raise Refused(f"Nothing was pinned. {pin_status.detail}")
        return pin_status
