"""Which endpoints should hold each pin: all that its alias leads to, for its tenant."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from bus.catalog import Catalog, DevKey, Tenant
from fleet import models
from fleet.catalog.publish import catalog_rules, catalog_tenants
from fleet.endpoints.status import Endpoint, Presence, endpoints
from gateway.dialects import DIALECTS, GENERIC, Cloud
from gateway.errors import ApiError
from gateway.routing.rules import RoutingTable


@dataclass(frozen=True)
class Target:
    endpoint: Endpoint
    key: DevKey  # a key whose rules route to the endpoint
    tenant: Tenant
    boot_id: str  # empty where a restart cannot be seen

    def terms(self, pin: models.Pin) -> str:
        """The engine's boot id, the tenant's name and the expiry. A change warms the pin again."""
        expiry = pin.expires_at.timestamp() if pin.expires_at else ""
        return f"{self.boot_id} {self.key.tenant} {expiry}"


class PinTargets:
    """Finds the endpoints of a pin, from a snapshot of the rules and heartbeats."""

    def __init__(self, presence: Presence) -> None:
        rules = catalog_rules()
        self._routing_table = RoutingTable(Catalog(rules=rules, tenants=catalog_tenants()))
        self._boot_ids = {each.status.url: each.status.boot_id for each in presence.engines()}
        self._endpoints: dict[str, list[Endpoint]] = defaultdict(list)
        for endpoint in endpoints(presence):
            self._endpoints[endpoint.destination].append(endpoint)
        ruled = models.DevKey.objects.exclude(rules=None)
        self._keys_with_rules = list(ruled.values_list("id", "tenant_id"))
        self.urls = {each.url for listed in self._endpoints.values() for each in listed}

    def of(self, pin: models.Pin) -> dict[str, Target]:
        """The pin's targets by URL, including those that only one key's own rules reach."""
        anyone = DevKey(id=0, name="pin", digest="", tenant=pin.tenant.name)
        own = (pk for pk, tenant in self._keys_with_rules if tenant == pin.tenant_id)
        tenant = self._routing_table.tenant(anyone)
        found: dict[str, Target] = {}
        for key in (anyone, *(replace(anyone, id=pk) for pk in own)):
            for endpoint in self._reached(key, pin.model_alias.name):
                boot_id = self._boot_ids.get(endpoint.url, "")
                found.setdefault(endpoint.url, Target(endpoint, key, tenant, boot_id))
        return found

    def _reached(self, key: DevKey, alias: str) -> list[Endpoint]:
        try:
            rules = self._routing_table.rules(key, alias)
        except ApiError:
            return []
        first = min(rule.priority for rule in rules)
        # A cloud charges for each warm-up. So may an unknown server, so its fallbacks get none.
        return [
            endpoint
            for rule in rules
            for endpoint in self._endpoints[rule.destination]
            if not isinstance(DIALECTS.get(endpoint.engine), Cloud)
            and (rule.priority == first or endpoint.engine != GENERIC.name)
        ]
