"""A destination's health, engines and caveats, as the pages show them."""

from collections import Counter
from dataclasses import dataclass

from django.db.models import QuerySet

from fleet.endpoints.engine_kinds import ENGINES, caveats
from fleet.endpoints.status import (
    Endpoint,
    Presence,
    Replica,
    endpoints,
    replicas,
    sleeping_destinations,
)
from fleet.models import Destination


@dataclass(frozen=True)
class DestinationStatus:
    destination: Destination
    endpoints: list[Endpoint]
    waiting: list[Replica]  # hosted engines that have no address yet
    wakes: bool = False  # a request would wait for it to wake, rather than fail
    held: int = 0  # the requests that do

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
            missing = [each for each in self.waiting if each.state != "asleep"]
            return "healthy" if self.serving == len(self.endpoints) and not missing else "degraded"
        if self.wakes:
            is_asleep = all(each.state in ("asleep", "failed") for each in self.waiting)
            return "asleep" if is_asleep else "waking"
        return "checking" if any(each.state == "checking" for each in self.endpoints) else "down"

    @property
    def caveats(self) -> list[tuple[str, str]]:
        return caveats(self.engines, self.destination.tenant_mark)


def statuses(destinations: QuerySet[Destination]) -> list[DestinationStatus]:
    presence = Presence.now()
    known, sleeping = endpoints(presence), sleeping_destinations(presence)
    waiting: Counter[str] = Counter()
    for queue in (queue for gateway in presence.gateways for queue in gateway.queues):
        waiting[queue.destination] += sum(queue.waiting.values())
    for endpoint in known:
        waiting[endpoint.destination] -= endpoint.queued
    related = destinations.select_related("deployment").prefetch_related("rules__model_alias")
    return [
        DestinationStatus(
            each,
            [endpoint for endpoint in known if endpoint.destination == each.name],
            [r for r in replicas(each.deployment, presence) if not r.url] if each.hosted else [],
            wakes=each.name in sleeping,
            held=max(0, waiting[each.name]) if each.name in sleeping else 0,
        )
        for each in related
    ]
