"""Dev keys and their skills."""

from typing import Any, get_args

from rest_framework import serializers

from bus.catalog import Priority
from fleet.models import DevKey, Tenant
from fleet.models.keys import DEFAULT_TENANT
from fleet.serializers.fields import Choice, DevKeyId, Distinct, Limit, Name, Strict


class SkillsSerializer(Strict):
    prefix_kv_cache = serializers.BooleanField(required=False)
    radix_cache_attention = serializers.BooleanField(required=False)


class DevKeySerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name()
    key = serializers.CharField(source="secret", read_only=True)
    hint = serializers.CharField(read_only=True)
    tenant = Name(default=DEFAULT_TENANT, allow_blank=True, allow_null=True)
    skills = SkillsSerializer(source="*", required=False)
    models = Distinct(child=Name(), max_length=256, required=False)
    rpm = Limit()
    tpm = Limit()
    max_concurrent = Limit()
    priority = Choice(get_args(Priority))
    expires_at = serializers.DateTimeField(required=False, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)

    def to_representation(self, instance: DevKey) -> dict[str, Any]:
        shown = super().to_representation(instance)
        if instance.secret is None:
            del shown["key"]
        return shown

    def create(self, validated_data: dict[str, Any]) -> DevKey:
        return DevKey.issue(**_with_tenant(validated_data))

    def update(self, instance: DevKey, validated_data: dict[str, Any]) -> Any:
        return super().update(instance, _with_tenant(validated_data))


def _with_tenant(fields: dict[str, Any]) -> dict[str, Any]:
    if "tenant" not in fields:
        return fields
    return fields | {"tenant": Tenant.named(fields["tenant"] or DEFAULT_TENANT)}


class KeyChoice(Strict):
    dev_key = DevKeyId()


class SkillsChange(KeyChoice):
    skills = SkillsSerializer()
