"""Read-only fields that show money in the fleet's currency."""

import time
from functools import cached_property
from typing import Any

from rest_framework import serializers

from bus.money import from_nanos
from fleet.models import DevKey, Tenant
from fleet.usage.budgets import budget_uses


class StoredMoney(serializers.FloatField):
    """An amount that is stored in the units of `bus.money`."""

    def to_representation(self, value: Any) -> Any:
        return from_nanos(value)


class Spent(serializers.FloatField):
    """A key's or a tenant's spending. For a list, it reads that of all of them at once."""

    def __init__(self) -> None:
        super().__init__(source="*", read_only=True, help_text="In the current `budget_period`.")

    def to_representation(self, value: Any) -> Any:
        return self._by_holder[value]

    @cached_property
    def _by_holder(self) -> dict[DevKey | Tenant, float]:
        shown: Any = self.root.instance
        holders = [shown] if isinstance(shown, DevKey | Tenant) else list(shown)
        uses = budget_uses(holders, time.time())
        return {holder: use.spent for holder, use in zip(holders, uses, strict=True)}
