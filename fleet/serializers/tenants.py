"""Tenants, and the limits that bind all their keys."""

from typing import Any, get_args

from rest_framework import serializers

from bus.catalog import Priority
from bus.spending import Period
from fleet.models import AllowedModel, Tenant
from fleet.serializers.fields import Choice, Distinct, Limit, Money, Name, Strict, unique_name
from fleet.serializers.money import Spent
from fleet.serializers.warnings import budget_without_prices, unknown_models


class TenantSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = unique_name(Tenant)
    groups = Distinct(child=Name(max_length=500), max_length=256, required=False)
    models = Distinct(child=Name(), max_length=256, required=False)
    rpm = Limit()
    tpm = Limit()
    budget = Money()
    budget_period = Choice(get_args(Period))
    spent = Spent()
    max_priority = Choice(get_args(Priority))

    def create(self, validated_data: dict[str, Any]) -> Tenant:
        return self.update(Tenant.objects.create(name=validated_data["name"]), validated_data)

    def update(self, instance: Tenant, validated_data: dict[str, Any]) -> Tenant:
        fields = dict(validated_data)
        if "models" in fields:
            AllowedModel.replace(instance, fields.pop("models"))
        super().update(instance, fields)
        return instance

    def find_warnings(self, saved: Tenant) -> list[str]:
        given = self.validated_data
        return unknown_models(given.get("models", [])) + budget_without_prices(given.get("budget"))
