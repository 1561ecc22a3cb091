"""A dev key as its member may change it: inside their tenants, and never with a looser limit."""

from collections.abc import Collection, Mapping
from typing import Any

from django.contrib.auth.models import AnonymousUser
from rest_framework import serializers

from bus.catalog import lower_priority
from fleet.access.visibility import visible_to
from fleet.catalog.routes import models_of
from fleet.models import DevKey, Tenant, User
from fleet.serializers.fields import Name
from fleet.serializers.keys import DevKeySerializer
from fleet.serializers.warnings import listed
from gateway.routing.rules import matches

MAX_KEYS = 25

_LIMITS = ("rpm", "tpm", "max_concurrent", "budget")


def key_serializer_for(user: User | AnonymousUser) -> type[DevKeySerializer]:
    return MemberKeySerializer if visible_to(user).member else DevKeySerializer


class MemberKeySerializer(DevKeySerializer):
    """Its errors are the same for a user or tenant that exists and for one that does not."""

    tenant = Name(required=False, allow_blank=True, allow_null=True)
    owner = Name(required=False)  # type: ignore[assignment]

    def validate_owner(self, name: str) -> User:
        if name.casefold() != self._member.username.casefold():
            raise serializers.ValidationError("Your keys are your own. Leave this out.")
        return self._member

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        key: DevKey | None = self.instance
        tenant = self._tenant(key, attrs.get("tenant"))
        problems = loosened(key, attrs) if key else {}
        priority = attrs.get("priority")
        if priority and lower_priority(priority, tenant.max_priority) != priority:
            problems["priority"] = f"The highest that “{tenant}” allows is {tenant.max_priority}."
        if problems:
            raise serializers.ValidationError(problems)
        if key is None and self._member.live_keys.count() >= MAX_KEYS:
            raise serializers.ValidationError(f"You may have {MAX_KEYS} keys. Revoke one first.")
        return attrs | {"tenant": tenant.name, "owner": self._member}

    def known_models(self, saved: DevKey) -> Collection[str]:
        return models_of([saved.tenant])[saved.tenant]

    @property
    def _member(self) -> User:
        member: User = self.context["request"].user
        return member

    def _tenant(self, key: DevKey | None, name: str | None) -> Tenant:
        if key and name in (None, key.tenant.name):
            return key.tenant
        own = list(visible_to(self._member).tenants())
        chosen = [tenant for tenant in own if tenant.name == name] if name else own
        if key:
            problem = "A key stays in its tenant. Make a new key in the other."
        elif len(chosen) == 1:
            return chosen[0]
        elif own:
            problem = f"Choose one of your tenants: {listed(own)}."
        else:
            problem = "You are in no tenant, so you cannot make a key. Ask an admin."
        raise serializers.ValidationError({"tenant": problem})


def loosened(key: DevKey, change: Mapping[str, Any]) -> dict[str, str]:
    """An error for each field in which the change would let the key do more than it does now."""
    problems = {}
    for name in (*_LIMITS, "expires_at"):
        limit = getattr(key, name)
        wanted = change.get(name, limit)
        if limit is not None and (wanted is None or wanted > limit):
            loosen = "raise or remove this limit" if name in _LIMITS else "put off the expiry"
            problems[name] = f"Only an admin can {loosen}."
    # Another period would leave out some of what is spent, or renew the budget sooner.
    if (
        key.budget is not None
        and change.get("budget_period", key.budget_period) != key.budget_period
    ):
        problems["budget_period"] = "Only an admin can change the period of a budget."
    allowed, names = key.models, change.get("models", key.models) or ["*"]
    if allowed and not all(any(matches(each, name) for each in allowed) for name in names):
        problems["models"] = f"Only an admin can allow more than {listed(allowed)}."
    return problems
