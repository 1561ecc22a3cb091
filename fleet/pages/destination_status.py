"""A destination's health, engines and caveats, as the pages show them."""

from dataclasses import dataclass

from django.db.models import QuerySet

from fleet.endpoints.engine_kinds import ENGINES, caveats
from fleet.endpoints.status import Endpoint, Presence, Replica, endpoints, replicas
from fleet.models import Destination


@dataclass(frozen=True)
class DestinationStatus:
    destination: Destination
    endpoints: list[Endpoint]
    waiting: list[Replica]  # hosted engines that have no address yet

    @property
    def engines(self) -> set[str]:
        return {endpoint.engine for endpoint in self.endpoints} or {self.destination.engine}

    @property
    def engine_title(self) -> str:
        titles = sorted(ENGINES.get(name, name) for name in self.engines - {"auto"})
        return ", ".join(titles) or "Not yet detected"

    @property
    def serving(self) -> int:
        return sum(endpoint.serving for endpoint in self.endpoints)

    @property
    def state(self) -> str:
        if self.serving:
            whole = self.serving == len(self.endpoints) and not self.waiting
            return "healthy" if whole else "degraded"
        return "checking" if any(each.state == "checking" for each in self.endpoints) else "down"

    @property
    def caveats(self) -> list[tuple[str, str]]:
        return caveats(self.engines, self.destination.tenant_mark)


def statuses(destinations: QuerySet[Destination]) -> list[DestinationStatus]:
    presence = Presence.now()
    known = endpoints(presence)
    related = destinations.select_related("deployment").prefetch_related("rules__model_alias")
    return [
        DestinationStatus(
            each,
            [endpoint for endpoint in known if endpoint.destination == each.name],
            [r for r in replicas(each.deployment, presence) if not r.url] if each.hosted else [],
        )
        for each in related
    ]
