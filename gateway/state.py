"""All that one gateway process knows. Requests read it; nothing in it waits for Redis."""

import asyncio
import os
import secrets
import socket
import time
from collections import Counter, deque

from msgspec import structs

from bus.cache import IndexEvent
from bus.catalog import Catalog
from bus.presence import EndpointLoad, EndpointStatus, GatewayHeartbeat, QueueStatus
from bus.secret import Secret
from gateway.dialects import GENERIC
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.probes import Prober
from gateway.endpoints.registry import Endpoints
from gateway.limits.budgets import Budgets
from gateway.limits.in_flight import InFlight
from gateway.limits.uploads import Uploads
from gateway.queue import usable_tokens
from gateway.routing.index import ExactIndex, Index
from gateway.routing.rules import RoutingTable
from gateway.telemetry.counters import Counters
from gateway.telemetry.finished_requests import FinishedRequests
from gateway.telemetry.miss_buffer import MissEvidenceBuffer
from gateway.telemetry.refusals import RefusalSampler
from gateway.telemetry.usage import UsageBuffer
from gateway.waiting import Queues
from gateway.waiting.sleep import SleepingModels

MAX_UNSENT_EVENTS = 5_000


class GatewayState:
    def __init__(self, secret: Secret) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.secret = secret
        self.routing_table: RoutingTable | None = None  # until a catalog has come
        self.has_catalog = asyncio.Event()
        self.placed: Counter[str] = Counter()  # engines, by deployment
        self.endpoints = Endpoints(secret, self._watch, self.update_queues)
        self.index = Index()
        self.in_flight = InFlight(self.name)
        self.budgets = Budgets(self.name)
        self.queues = Queues(self.endpoints, self._cache_room, self.publish_event)
        self.sleeping = SleepingModels(self.endpoints)
        self.uploads = Uploads()
        self.usage = UsageBuffer(self.name)
        self.refusals = RefusalSampler(self.usage.add)
        self.counters = Counters()
        self.miss_evidence = MissEvidenceBuffer(secret)
        self.finished_requests = FinishedRequests()
        self.unsent: deque[IndexEvent] = deque(maxlen=MAX_UNSENT_EVENTS)
        self.unsent_first_tokens: deque[str] = deque(maxlen=MAX_UNSENT_EVENTS)
        self.needs_publish = asyncio.Event()  # there are unsent events, or the load changed
        self.token_digests: tuple[str, ...] = ()
        self._catalog_version = ""

    def set_catalog(self, catalog: Catalog) -> None:
        self.routing_table = RoutingTable(catalog)
        self.placed = Counter(each.deployment for each in catalog.placements)
        self.endpoints.set_catalog(catalog)
        self.token_digests = catalog.token_digests
        self._catalog_version = catalog.version
        self.has_catalog.set()

    def publish_event(self, event: IndexEvent) -> None:
        """Gives an event to this gateway's index now, and to the other gateways soon."""
        self.index.enqueue(event)
        self.unsent.append(event)
        self.needs_publish.set()

    def update_queues(self) -> None:
        if self.routing_table:
            destinations = self.routing_table.destinations.values()
            self.queues.update(destinations)
            self.sleeping.update(destinations, self.queues.is_stopping)

    def queue_statuses(self) -> list[QueueStatus]:
        now, held = time.monotonic(), self.sleeping.held
        queues = self.queues.destinations.items()
        return [queue.status(name, now, held.get(name, ())) for name, queue in queues]

    def heartbeat(self) -> GatewayHeartbeat:
        queues, now = self.queues.destinations, time.monotonic()
        loads = {name: queue.loads(now) for name, queue in queues.items()}
        queued = Counter(
            (name, each.endpoint) for name, queue in queues.items() for each in queue.waiters
        )

        def status(endpoint: Endpoint) -> EndpointStatus:
            destination, url = endpoint.address.destination, endpoint.url
            index = self.index.endpoints.get(url)
            return structs.replace(
                endpoint.status(index.estimate_error if index else None),
                queued=queued[destination, url],
                load=loads[destination].get(url, EndpointLoad()),
            )

        return GatewayHeartbeat(
            name=self.name,
            catalog_version=self._catalog_version,
            endpoints=tuple(map(status, self.endpoints)),
            queues=tuple(each for each in self.queue_statuses() if each.waiting),
        )

    def endpoints_needing_snapshot(self) -> list[str]:
        """The engines from which a report may have been missed."""
        for endpoint in self.endpoints:
            self._choose_index(endpoint)  # a replay may have ended on an earlier boot
        indexes = {each.url: self.index.endpoints.get(each.url) for each in self.endpoints}
        return [
            url
            for url, index in indexes.items()
            if isinstance(index, ExactIndex) and not index.synced
        ]

    def _cache_room(self, endpoint: Endpoint) -> int | None:
        """As stated, or else as the index has learned it.

        The misses of a cloud, which an unknown server may be, say nothing of a cache's size.
        """
        stated = usable_tokens(endpoint.tier_tokens) or endpoint.capacity_tokens
        if stated or endpoint.is_cloud or endpoint.dialect is GENERIC:
            return stated
        index = self.index.endpoints.get(endpoint.url)
        return index.capacity if index else None

    def _choose_index(self, endpoint: Endpoint) -> None:
        """A hosted engine's index is exact for as long as its cache is reported."""
        url = endpoint.url
        if boot_id := endpoint.address.boot_id or endpoint.kv_events_id:
            self.index.boot(url, boot_id)
        elif endpoint.address.replica and isinstance(self.index.endpoints.get(url), ExactIndex):
            self.index.forget(url)

    async def _watch(self, endpoint: Endpoint) -> None:
        self._choose_index(endpoint)
        await Prober(endpoint, lambda: self.in_flight.of(endpoint.url)[0], self.publish_event).run()
