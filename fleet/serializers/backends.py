"""Add backend: a destination, an alias and a rule in one step. It only ever adds."""

from typing import Any

from rest_framework.exceptions import ValidationError

from fleet.clients.bus import fleet_secret
from fleet.endpoints.engine_kinds import ENGINES
from fleet.models import Destination, RoutingRule
from fleet.serializers.destinations import ApiKey, Headers
from fleet.serializers.fields import Choice
from fleet.serializers.routing import RuleSerializer, check_destination


class BackendSerializer(RuleSerializer):
    api_key = ApiKey()
    headers = Headers()
    engine = Choice(ENGINES)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        check_destination(attrs["destination"], attrs["endpoint"])
        known = Destination.objects.filter(name=attrs["destination"]).first()
        if known is None:
            return attrs
        stored, given = known.encrypted_api_key, attrs.get("encrypted_api_key")
        if stored and given and fleet_secret().decrypt(stored) != fleet_secret().decrypt(given):
            problem = (
                f"“{known}” has another API key, which all its endpoints share. Leave this blank, "
                "choose another name, or change the key under Destinations."
            )
            raise ValidationError({"api_key": problem})
        has_headers, has_engine = (
            attrs.get("encrypted_headers"),
            attrs.get("engine", "auto") != "auto",
        )
        if has_headers or (has_engine and attrs["engine"] != known.engine):
            problem = f"“{known}” exists. Choose another name, or change it under Destinations."
            raise ValidationError({"headers" if has_headers else "engine": problem})
        rules = known.rules.filter(
            model_alias__name=attrs["model_alias"], tenant=None, dev_key=None
        )
        asked = {"upstream_model": attrs["upstream_model"]} if "upstream_model" in attrs else {}
        rule = rules.filter(**asked).first()
        if rules and not rule:
            problem = (
                f"“{known}” already serves this alias with another upstream model. "
                "Leave this blank, choose another name, or edit the rule."
            )
            raise ValidationError({"upstream_model": problem})
        if rule and attrs["endpoint"] in known.endpoints and (stored or not given):
            raise ValidationError({"endpoint": f"“{known}” already has this endpoint and alias."})
        return attrs | ({"upstream_model": rule.upstream_model} if rule else {})

    def create(self, validated_data: dict[str, Any]) -> RoutingRule:
        api_key = validated_data.pop("encrypted_api_key", "")
        settings = {
            "engine": validated_data.pop("engine", "auto"),
            "encrypted_headers": validated_data.pop("encrypted_headers", ""),
        }
        Destination.objects.get_or_create(name=validated_data["destination"], defaults=settings)
        rule = super().create(validated_data)
        if api_key and not rule.destination.has_api_key:
            rule.destination.encrypted_api_key = api_key
            rule.destination.save()
        return rule


class CloudSerializer(BackendSerializer):
    """A backend that comes after its alias's other rules, which get `overflow_after_seconds`."""

    def validate_endpoint(self, url: str) -> str:
        if url.startswith("https://resource."):
            raise ValidationError("Put the name of your Azure resource in place of RESOURCE.")
        return url

    def create(self, validated_data: dict[str, Any]) -> RoutingRule:
        overflow = validated_data.pop("overflow_after_seconds", None)
        others = RoutingRule.objects.filter(
            model_alias__name=validated_data["model_alias"], tenant=None, dev_key=None
        ).exclude(destination__name=validated_data["destination"])
        if overflow is not None:
            others.filter(overflow_after_seconds=None).update(overflow_after_seconds=overflow)
        last = max(others.values_list("priority", flat=True), default=-1)
        return super().create(validated_data | {"priority": last + 1})
