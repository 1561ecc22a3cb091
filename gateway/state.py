"""All that one gateway process knows. Requests read it; nothing in it waits for Redis."""

import asyncio
import os
import secrets
import socket
from collections import Counter, deque
from collections.abc import Iterable

from bus.cache import IndexEvent
from bus.catalog import Catalog, Destination
from bus.presence import GatewayHeartbeat
from bus.secret import Secret
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.health import HUNG, State
from gateway.endpoints.probes import Prober
from gateway.endpoints.registry import Endpoints
from gateway.limits.in_flight import InFlight
from gateway.limits.uploads import Uploads
from gateway.routing.index import ExactIndex, Index
from gateway.routing.rules import RoutingTable
from gateway.telemetry.counters import Counters
from gateway.telemetry.miss_buffer import MissEvidenceBuffer
from gateway.telemetry.usage import UsageBuffer

MAX_UNSENT_FACTS = 5_000


class GatewayState:
    def __init__(self, secret: Secret) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.secret = secret
        self.routing_table: RoutingTable | None = None  # until a catalog has come
        self.has_catalog = asyncio.Event()
        self.destinations: dict[str, Destination] = {}
        self.placed: Counter[str] = Counter()  # engines, by deployment
        self.endpoints = Endpoints(secret, self._watch)
        self.index = Index()
        self.in_flight = InFlight(self.name)
        self.uploads = Uploads()
        self.usage = UsageBuffer(self.name)
        self.counters = Counters()
        self.served = MissEvidenceBuffer(secret)
        self.unsent: deque[IndexEvent] = deque(maxlen=MAX_UNSENT_FACTS)
        self.has_news = asyncio.Event()  # facts, or a change of load
        self.token_digests: tuple[str, ...] = ()
        self._catalog_version = ""
        self._hung_elsewhere: set[str] = set()

    def set_catalog(self, catalog: Catalog) -> None:
        self.routing_table = RoutingTable(catalog)
        self.destinations = {each.name: each for each in catalog.destinations}
        self.placed = Counter(each.deployment for each in catalog.placements)
        self.endpoints.set_catalog(catalog)
        self.token_digests = catalog.token_digests
        self._catalog_version = catalog.version
        self.has_catalog.set()

    def publish_event(self, event: IndexEvent) -> None:
        """Gives a fact to this index now, and to the others soon."""
        self.index.enqueue(event)
        self.unsent.append(event)
        self.has_news.set()

    def heartbeat(self) -> GatewayHeartbeat:
        def error(endpoint: Endpoint) -> float | None:
            holdings = self.index.endpoints.get(endpoint.url)
            return holdings.estimate_error if holdings else None

        return GatewayHeartbeat(
            name=self.name,
            catalog_version=self._catalog_version,
            endpoints=tuple(endpoint.status(error(endpoint)) for endpoint in self.endpoints),
        )

    def apply_peer_health(self, peers: Iterable[GatewayHeartbeat]) -> None:
        """Believes another gateway's finding, once: our own probe decides when it is over."""
        hung = {each.url for peer in peers for each in peer.endpoints if each.detail == HUNG}
        news, self._hung_elsewhere = hung - self._hung_elsewhere, hung
        for endpoint in self.endpoints:
            if endpoint.url in news and endpoint.health.up:
                # In other words than HUNG, or two gateways would go on convincing each other.
                endpoint.health.down(State.STALLED, "another gateway found that it has hung")

    def endpoints_needing_snapshot(self) -> list[str]:
        """The ACE engines of which a report may have been missed."""
        for endpoint in self.endpoints:
            if endpoint.address.boot_id:  # a replay may have ended on an earlier boot
                self.index.boot(endpoint.url, endpoint.address.boot_id)
        holdings = {each.url: self.index.endpoints.get(each.url) for each in self.endpoints}
        return [
            url
            for url, held in holdings.items()
            if isinstance(held, ExactIndex) and not held.synced
        ]

    async def _watch(self, endpoint: Endpoint) -> None:
        if endpoint.address.boot_id:
            self.index.boot(endpoint.url, endpoint.address.boot_id)
        await Prober(endpoint, lambda: self.in_flight.of(endpoint.url)[1], self.publish_event).run()
