"""Asks the gateway's routing table which models a key or a tenant can use."""

from collections.abc import Iterable
from functools import cache

from django.db.models import QuerySet

from bus.catalog import Catalog, DevKey
from fleet import models
from fleet.catalog.publish import catalog_destinations, catalog_rules, catalog_tenants
from gateway.routing.rules import RoutingTable


def routing_table() -> RoutingTable:
    """The stored rules, tenants and destinations. The keys, which may be many, are left out."""
    rules, tenants, destinations = catalog_rules(), catalog_tenants(), catalog_destinations()
    return RoutingTable(Catalog(rules=rules, tenants=tenants, destinations=destinations))


def keys_that_reach(alias: str, keys: QuerySet[models.DevKey]) -> list[int]:
    """The ids, newest first, of those keys for which some model name leads to this alias."""
    table, allowed = routing_table(), models.AllowedModel.names_by_holder(keys)
    with_rules = set(models.RoutingRule.objects.values_list("dev_key", flat=True))

    @cache  # thousands of keys are routed alike
    def reaches(key_id: int, tenant: str, names: tuple[str, ...]) -> bool:
        key = DevKey(id=key_id, name="", digest="", tenant=tenant, models=names)
        rules = (rule for name in (alias, *names) for rule in table.find(key, name))
        return any(rule.model_alias == alias for rule in rules)

    return [
        pk
        for pk, tenant in keys.order_by("-pk").values_list("pk", "tenant__name")
        if reaches(pk if pk in with_rules else 0, tenant, tuple(allowed.get(pk, ())))
    ]


def models_of(tenants: Iterable[models.Tenant]) -> dict[models.Tenant, list[str]]:
    """The names that a new key of each tenant could ask for."""
    table = routing_table()
    return {
        tenant: list(table.aliases(DevKey(id=0, name="", digest="", tenant=tenant.name)))
        for tenant in tenants
    }
