"""Asks the gateway's routing table which models a key or a tenant can use."""

from collections.abc import Hashable, Iterable

from django.db.models import Q

from bus.catalog import Catalog, DevKey
from fleet.catalog.publish import catalog_destinations, catalog_keys, catalog_rules, catalog_tenants
from fleet.models import RoutingRule, Tenant
from fleet.models.keys import EVERY_KEY
from gateway.routing.rules import RoutingTable


def routing_table() -> RoutingTable:
    """The stored rules, tenants and destinations. The keys, which may be many, are left out."""
    rules, tenants, destinations = catalog_rules(), catalog_tenants(), catalog_destinations()
    return RoutingTable(Catalog(rules=rules, tenants=tenants, destinations=destinations))


def keys_that_reach(alias: str, keys: Q = EVERY_KEY) -> list[DevKey]:
    """Those of `keys` for which some model name leads to this alias's rules."""
    table = routing_table()
    with_rules = set(RoutingRule.objects.values_list("dev_key", flat=True))
    reaches: dict[Hashable, bool] = {}  # thousands of keys are routed alike
    found = []
    for key in catalog_keys(keys):
        alike = (key.id if key.id in with_rules else None, key.tenant, key.models)
        if alike not in reaches:
            rules = (rule for name in (alias, *key.models) for rule in table.find(key, name))
            reaches[alike] = any(rule.model_alias == alias for rule in rules)
        if reaches[alike]:
            found.append(key)
    return found


def models_of(tenants: Iterable[Tenant]) -> dict[Tenant, list[str]]:
    """The names that a new key of each tenant could ask for."""
    table = routing_table()
    return {
        tenant: list(table.aliases(DevKey(id=0, name="", digest="", tenant=tenant.name)))
        for tenant in tenants
    }
