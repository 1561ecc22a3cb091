"""Add backend: a destination, an alias and a rule in one step. It only ever adds."""

from typing import Any

from rest_framework.exceptions import ValidationError

from fleet.clients.bus import fleet_secret
from fleet.models import Destination, RoutingRule
from fleet.serializers.destinations import ApiKey
from fleet.serializers.routing import RuleSerializer, check_destination


class BackendSerializer(RuleSerializer):
    api_key = ApiKey()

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
        rule = super().create(validated_data)
        if api_key and not rule.destination.has_api_key:
            rule.destination.encrypted_api_key = api_key
            rule.destination.save()
        return rule
