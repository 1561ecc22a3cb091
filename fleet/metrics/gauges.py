"""The state of the whole fleet as metrics. Labels name only what an admin has configured."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from bus import codec
from bus.link import Link
from bus.presence import EngineState
from bus.topics import CATALOG, TASKS_IGNORED, USAGE, USAGE_SET_ASIDE
from fleet.endpoints.status import Endpoint, Presence, endpoints, replicas
from fleet.live.tree_mirrors import tree_mirrors
from fleet.models import Deployment, Installation
from fleet.pins.copies import PINS
from fleet.pins.status import STATUSES, PinStatus
from fleet.pins.targets import PinTargets

_REPLICA_STATES = ("pending", *get_args(EngineState))
_ENDPOINT_STATES = ("healthy", "down", "checking", "draining", "drained")


@dataclass(frozen=True)
class BusState:
    presence: Presence
    catalog_version: str | None
    usage_entries: int
    oldest_usage_at: float | None
    counts: Mapping[str, int]

    @classmethod
    async def read(cls, link: Link) -> "BusState":
        catalog = await link.latest(CATALOG)
        records = [record for _, batch in await link.oldest(USAGE, 1) for record in batch]
        return cls(
            await Presence.read(link),
            catalog.version if catalog else None,
            await link.length(USAGE),
            min((each.at + each.duration_ms / 1000 for each in records), default=None),
            await link.counts(),
        )


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"ace_control_{name}", meaning, value)


def of_process() -> Iterator[Metric]:
    thrashing = sum(mirror.summary.thrash is not None for mirror in tree_mirrors.mirrors.values())
    yield gauge("thrashing_endpoints", "Endpoints that evict what is soon asked for.", thrashing)
    ignored = CounterMetricFamily(
        "ace_control_bus_ignored", "Messages that it did not act on.", labels=["reason"]
    )
    for reason in get_args(codec.Reason):
        ignored.add_metric([reason], codec.ignored[reason])
    yield ignored


def of_bus(bus: BusState) -> Iterator[Metric]:
    gateways = bus.presence.gateways
    stale = sum(gateway.catalog_version != bus.catalog_version for gateway in gateways)
    waited = max(0.0, time.time() - bus.oldest_usage_at) if bus.oldest_usage_at else 0.0
    yield gauge("gateways", "Gateway processes with a heartbeat.", len(gateways))
    yield gauge("gateways_stale", "Gateway processes that are not on the latest catalog.", stale)
    yield gauge("workers", "Workers with a heartbeat.", len(bus.presence.workers))
    yield gauge("usage_backlog_entries", "Batches of usage that wait for SQL.", bus.usage_entries)
    yield gauge("usage_oldest_seconds", "How long the oldest of them has waited.", waited)
    for name, meaning in (
        (USAGE_SET_ASIDE, "Usage records that SQL refused."),
        (TASKS_IGNORED, "Celery tasks that were not signed with the fleet's secret."),
    ):
        yield CounterMetricFamily(f"ace_control_{name}", meaning, bus.counts[name])


def of_configuration(bus: BusState) -> list[Metric]:
    """The metrics that need the database."""
    presence = bus.presence
    in_force = Installation.objects.filter(catalog_version=bus.catalog_version).exists()
    deployments = Deployment.objects.select_related("destination")
    engines = [(d.name, each.state) for d in deployments for each in replicas(d, presence)]
    checked = [(each.destination, _state_label(each)) for each in endpoints(presence)]
    targets = PinTargets(presence)
    counts = Counter(PinStatus.of(pin, targets).status for pin in PINS.prefetch_related("copies"))
    pins = GaugeMetricFamily("ace_control_pins", "Pins of each status.", labels=["status"])
    for status in STATUSES:
        pins.add_metric([status], counts[status])
    return [
        gauge("catalog_in_force", "1 while Redis holds the stored configuration.", in_force),
        _by_state("replicas", "deployment", engines, _REPLICA_STATES),
        _by_state("endpoints", "destination", checked, _ENDPOINT_STATES),
        pins,
    ]


def _state_label(endpoint: Endpoint) -> str:
    """Every fault counts as `down`, which the alerts watch."""
    state = "draining" if endpoint.state == "stopping" else endpoint.state
    return state if state in _ENDPOINT_STATES else "down"


def _by_state(
    name: str, owner: str, found: Iterable[tuple[str, str]], states: Iterable[str]
) -> Metric:
    meaning = f"A {owner}'s {name} in each state."
    family = GaugeMetricFamily(f"ace_control_{name}", meaning, labels=[owner, "state"])
    counts = Counter(found)
    for label in sorted({label for label, _ in counts}):
        for state in states:
            family.add_metric([label, state], counts[label, state])
    return family
