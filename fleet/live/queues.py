"""Joins what the gateways say of their queues into one view of the fleet."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from bus.catalog import Priority
from bus.presence import EndpointLoad, GatewayHeartbeat, QueueStatus


class QueueView(NamedTuple):
    """An endpoint's conversations, and the queue of its destination."""

    load: EndpointLoad | None = None  # None: no gateway reports the endpoint
    queue: QueueStatus | None = None  # None: nothing waits


def queue_views(gateways: list[GatewayHeartbeat]) -> dict[str, QueueView]:
    """By endpoint URL. Each gateway counts the whole fleet's load, so the newest report is used."""
    queues = _summed(queue for gateway in gateways for queue in gateway.queues)
    return {
        endpoint.url: QueueView(endpoint.load, queues.get(endpoint.destination))
        for gateway in sorted(gateways, key=lambda each: each.at)
        for endpoint in gateway.endpoints
    }


def _summed(queues: Iterable[QueueStatus]) -> dict[str, QueueStatus]:
    waiting: dict[str, Counter[Priority]] = defaultdict(Counter)
    longest: dict[str, float] = defaultdict(float)
    for queue in queues:
        waiting[queue.destination].update(queue.waiting)
        longest[queue.destination] = max(longest[queue.destination], queue.longest_wait_seconds)
    return {
        name: QueueStatus(destination=name, waiting=counts, longest_wait_seconds=longest[name])
        for name, counts in waiting.items()
    }
