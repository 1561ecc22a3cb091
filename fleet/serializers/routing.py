"""Model aliases and routing rules."""

from typing import Any

from rest_framework import serializers

from fleet.endpoints.url_secrets import set_endpoints
from fleet.models import Destination, ModelAlias, RoutingRule, Tenant
from fleet.serializers.destinations import MAX_ENDPOINTS
from fleet.serializers.fields import (
    MAX_PRICE,
    DevKeyId,
    EndpointURL,
    Money,
    Name,
    Seconds,
    Strict,
    unique_name,
)
from fleet.serializers.warnings import tenant_without_keys
from gateway.routing.rules import matches

_IDENTITY = ("model_alias", "destination", "upstream_model", "tenant", "dev_key")


class AliasSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = unique_name(ModelAlias)
    input_price = Money(MAX_PRICE)
    cached_price = Money(MAX_PRICE)
    output_price = Money(MAX_PRICE)
    created_at = serializers.DateTimeField(read_only=True)

    def create(self, validated_data: dict[str, Any]) -> ModelAlias:
        return ModelAlias.objects.create(**validated_data)

    def update(self, instance: ModelAlias, validated_data: dict[str, Any]) -> Any:
        """An edited alias and its rules become the user's, so that `up` no longer removes them."""
        if any(getattr(instance, name) != value for name, value in validated_data.items()):
            instance.made_by_up = False
            instance.rules.update(made_by_up=False)
        return super().update(instance, validated_data)


class RuleSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    model_alias = Name()
    destination = Name()
    endpoint = EndpointURL(write_only=True, required=False)
    upstream_model = Name(max_length=500, required=False, allow_blank=True, allow_null=True)
    weight = serializers.IntegerField(min_value=0, max_value=10**6, required=False)
    priority = serializers.IntegerField(min_value=-(10**6), max_value=10**6, required=False)
    overflow_after_seconds = Seconds(allow_null=True)
    tenant = Name(required=False, allow_null=True, allow_blank=True)
    dev_key = DevKeyId(required=False, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)

    def validate_upstream_model(self, name: str | None) -> str:
        return name or ""

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        name, tenant, key = (self._after(attrs, f) for f in ("destination", "tenant", "dev_key"))
        if tenant and key and key.tenant.name != str(tenant):
            problem = f"This key belongs to tenant “{key.tenant}”, so the rule would never apply."
            raise serializers.ValidationError({"dev_key": problem})
        check_destination(str(name), attrs.get("endpoint"))
        upserts = not self.instance and not self.context.get("create_only")
        duplicate = None if upserts else self._duplicate(attrs)
        if duplicate:
            problem = f"This would repeat {duplicate}, which already exists. Edit that one instead."
            raise serializers.ValidationError({"destination": problem})
        return attrs | {"destination": str(name)}

    def create(self, validated_data: dict[str, Any]) -> RoutingRule:
        """Creating a rule that already exists updates it. A duplicate would double its weight."""
        fields = _resolve(validated_data)
        rule = RoutingRule(**fields)
        same = RoutingRule.objects.filter(**{name: getattr(rule, name) for name in _IDENTITY})
        saved: RoutingRule = super().update(same.first() or rule, fields)
        return saved

    def update(self, instance: RoutingRule, validated_data: dict[str, Any]) -> Any:
        return super().update(instance, _resolve(validated_data))

    def find_warnings(self, saved: RoutingRule) -> list[str]:
        given, key, alias = self.validated_data, saved.dev_key, saved.model_alias.name
        if saved.tenant and given.get("tenant") and not key:
            return tenant_without_keys(saved.tenant, "no request will follow this rule")
        if key and key.models and given.keys() & {"dev_key", "model_alias"}:
            allowed = any(matches(name, alias) or matches(alias, name) for name in key.models)
            if not allowed:
                return [f"The key “{key}” may not use “{alias}”. Add it to the key's models."]
        return []

    def _duplicate(self, attrs: dict[str, Any]) -> RoutingRule | None:
        """Another rule that this one would duplicate after the update."""
        alias, destination, upstream, tenant, key = (self._after(attrs, f) for f in _IDENTITY)
        same = RoutingRule.objects.filter(
            model_alias__name=str(alias),
            destination__name=str(destination),
            upstream_model=upstream or "",
            tenant__name=str(tenant) if tenant else None,
            dev_key=key,
        )
        return same.exclude(pk=self._after({}, "pk")).first()

    def _after(self, attrs: dict[str, Any], field: str) -> Any:
        return attrs.get(field, getattr(self.instance, field, None))


def check_destination(name: str, endpoint: str | None) -> None:
    destination = Destination.objects.filter(name=name).first()
    if destination is None and endpoint is None:
        problem = f"No destination is named “{name}”. Create it, or give its `endpoint` here."
        raise serializers.ValidationError({"destination": problem})
    if destination and endpoint and destination.hosted:
        problem = f"“{name}” is a deployment, and has only its own engines. Choose another name."
        raise serializers.ValidationError({"destination": problem})
    if destination and endpoint and len({*destination.endpoints, endpoint}) > MAX_ENDPOINTS:
        problem = f"A destination has at most {MAX_ENDPOINTS} endpoints."
        raise serializers.ValidationError({"endpoint": problem})


def _resolve(names: dict[str, Any]) -> dict[str, Any]:
    """Resolves names to objects, creating missing ones, and marks the rule as the user's."""
    fields = names | {"made_by_up": False}
    destination = Destination.objects.get_or_create(name=names["destination"])[0]
    endpoint = fields.pop("endpoint", None)
    if endpoint and endpoint not in destination.endpoints:
        set_endpoints(destination, [*destination.endpoints, names["endpoint"]])
        destination.save()
    fields["destination"] = destination
    if "model_alias" in names:
        fields["model_alias"] = ModelAlias.objects.get_or_create(name=names["model_alias"])[0]
    if "tenant" in names:
        fields["tenant"] = Tenant.named(names["tenant"]) if names["tenant"] else None
    return fields
