"""Asks the gateway's routing table which models a key or a tenant can use."""

from collections.abc import Iterable

from bus.catalog import Catalog, DevKey
from fleet.catalog.publish import catalog_rules, catalog_tenants
from fleet.models import Tenant
from gateway.routing.rules import RoutingTable


def routing_table() -> RoutingTable:
    """The stored rules and tenants. The keys, which may be many, are left out."""
    return RoutingTable(Catalog(rules=catalog_rules(), tenants=catalog_tenants()))


def models_of(tenants: Iterable[Tenant]) -> dict[Tenant, list[str]]:
    """The names that a new key of each tenant could ask for."""
    table = routing_table()
    return {
        tenant: list(table.aliases(DevKey(id=0, name="", digest="", tenant=tenant.name)))
        for tenant in tenants
    }
