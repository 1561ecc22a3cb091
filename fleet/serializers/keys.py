"""Dev keys and their skills."""

from collections.abc import Collection
from typing import Any, get_args

from django.db.models import QuerySet
from rest_framework import serializers

from bus.catalog import Priority
from bus.spending import Period
from fleet.access.visibility import visible_to
from fleet.models import AllowedModel, DevKey, Tenant, User
from fleet.models.tenants import DEFAULT_TENANT
from fleet.serializers.fields import Choice, DevKeyId, Distinct, Limit, Money, Name, Strict
from fleet.serializers.money import Spent
from fleet.serializers.warnings import budget_without_prices, did_you_mean, unknown_models


class SkillsSerializer(Strict):
    prefix_kv_cache = serializers.BooleanField(required=False)
    radix_cache_attention = serializers.BooleanField(required=False)


class Owner(serializers.CharField):
    """A user, by name. A blank name is nobody."""

    def run_validation(self, data: Any = serializers.empty) -> Any:
        return super().run_validation(None if isinstance(data, str) and not data.strip() else data)

    def to_internal_value(self, data: Any) -> Any:
        name = Name(max_length=150).run_validation(data)
        if user := User.named(name):
            return user
        known = User.objects.values_list("username", flat=True)
        raise serializers.ValidationError(f"No user is named “{name}”.{did_you_mean(name, known)}")


class DevKeySerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name()
    key = serializers.CharField(source="secret", read_only=True)
    hint = serializers.CharField(read_only=True)
    tenant = Name(default=DEFAULT_TENANT, allow_blank=True, allow_null=True)
    owner = Owner(required=False, allow_null=True, help_text="A username. The key ends with them.")
    skills = SkillsSerializer(source="*", required=False)
    models = Distinct(child=Name(), max_length=256, required=False)
    rpm = Limit()
    tpm = Limit()
    max_concurrent = Limit()
    budget = Money()
    budget_period = Choice(get_args(Period))
    spent = Spent()
    priority = Choice(get_args(Priority))
    expires_at = serializers.DateTimeField(required=False, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)

    def to_representation(self, instance: DevKey) -> dict[str, Any]:
        shown = super().to_representation(instance)
        if instance.secret is None:
            del shown["key"]
        return shown | {"priority": instance.effective_priority}

    def create(self, validated_data: dict[str, Any]) -> DevKey:
        tenant = Tenant.named(validated_data["tenant"] or DEFAULT_TENANT)
        return self.update(DevKey.issue(name="", tenant=tenant), validated_data)

    def update(self, instance: DevKey, validated_data: dict[str, Any]) -> DevKey:
        fields = dict(validated_data)
        if "models" in fields:
            AllowedModel.replace(instance, fields.pop("models"))
        if "tenant" in fields:
            fields["tenant"] = Tenant.named(fields["tenant"] or DEFAULT_TENANT)
            # A rule that names both this key and its tenant would otherwise stop applying.
            instance.rules.filter(tenant=instance.tenant).update(tenant=fields["tenant"])
        super().update(instance, fields)
        return instance

    def known_models(self, saved: DevKey) -> Collection[str] | None:
        """The aliases that a warning may name. None is all."""
        return None

    def find_warnings(self, saved: DevKey) -> list[str]:
        found = unknown_models(self.validated_data.get("models", []), self.known_models(saved))
        if saved.effective_priority != saved.priority and "priority" in self.validated_data:
            found.append(
                f"It runs at {saved.effective_priority} priority, the highest that "
                f"“{saved.tenant}” allows for a member's key."
            )
        found += budget_without_prices(self.validated_data.get("budget"))
        if "expires_at" in self.validated_data and saved.expired:
            found.append(
                f"The expiry, {saved.expires_at:%Y-%m-%d %H:%M} UTC, is in the past, "
                "so the key's requests will get 401."
            )
        return found


class VisibleKeyId(DevKeyId):
    def get_queryset(self) -> QuerySet[DevKey]:
        return visible_to(self.context["request"].user).keys()


class KeyChoice(Strict):
    dev_key = VisibleKeyId()


class SkillsChange(KeyChoice):
    skills = SkillsSerializer()
