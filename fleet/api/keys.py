"""/dev_keys and /dev_key/skills: who may send requests, and what the cache does for them."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.api.base import ConfigurationViewSet, published
from fleet.catalog.publish import changing
from fleet.models import DevKey, Tenant
from fleet.models.keys import DEFAULT_TENANT
from fleet.serializers.fields import DevKeyId, Distinct, Limit, Name, Strict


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


class DevKeyViewSet(ConfigurationViewSet):
    queryset = DevKey.unrevoked()
    serializer_class = DevKeySerializer

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def rotate(self, request: Request, pk: str) -> Response:
        """Replaces the secret at once. Only this reply holds the new one, as `key`."""
        with changing():
            key = self.get_object()
            key.rotate()
        return published(Response(DevKeySerializer(key).data))


class KeyChoice(Strict):
    dev_key = DevKeyId()


class SkillsChange(KeyChoice):
    skills = SkillsSerializer()


class SkillsView(APIView):
    serializer_class = SkillsChange

    @extend_schema(parameters=[KeyChoice])
    def get(self, request: Request) -> Response:
        choice = KeyChoice(data={"dev_key": request.query_params.get("dev_key")})
        choice.is_valid(raise_exception=True)
        return _skills(choice.validated_data["dev_key"])

    def post(self, request: Request) -> Response:
        change = SkillsChange(data=request.data)
        with changing():
            change.is_valid(raise_exception=True)
            key = change.update(change.validated_data["dev_key"], change.validated_data["skills"])
        return published(_skills(key))


def _skills(key: DevKey) -> Response:
    return Response({"dev_key": key.pk, "skills": SkillsSerializer(key).data})
