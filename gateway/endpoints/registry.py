"""The endpoints of every destination, kept in sync with the catalog, the workers and DNS."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from bus.catalog import Catalog
from bus.presence import HostedEngine, WorkerHeartbeat
from bus.secret import Secret
from gateway.endpoints.discovery import Address, addresses, placed_engines, resolve
from gateway.endpoints.endpoint import Endpoint

DNS_INTERVAL = 5.0
READY_REPORT_SECONDS = 2.0  # a worker reports that an engine is ready within this time


class Endpoints:
    """`watch` is run for each endpoint, from when it appears until its last request has ended."""

    def __init__(
        self,
        secret: Secret,
        watch: Callable[[Endpoint], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        self._on_change = on_change
        self._secret = secret
        self._watch = watch
        self._catalog = Catalog()
        self._workers: Sequence[WorkerHeartbeat] = ()
        self._resolved: dict[str, tuple[str, ...]] = {}
        self._catalog_changed = asyncio.Event()
        self._reconciled = asyncio.Event()
        self._current: dict[Address, Endpoint] = {}
        self._by_destination: dict[str, list[Endpoint]] = {}
        self._replicas: dict[str, list[HostedEngine]] = {}
        self._watchers: dict[Endpoint, asyncio.Future[None]] = {}

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._current.values())

    def of(self, destination: str) -> Sequence[Endpoint]:
        return self._by_destination.get(destination, ())

    def serving(self, destination: str, model: str) -> Sequence[Endpoint]:
        """Those that list the model, if any does. Many engines serve under a name they do not list.

        An endpoint that has no list of models may serve any.
        """
        peers = self.of(destination)
        if len(peers) < 2 or not any(each.lists(model) for each in peers):
            return peers
        return [it for it in peers if it.lists(model) or (it.probed.is_set() and not it.models)]

    def replicas(self, destination: str) -> Sequence[HostedEngine]:
        """A deployment's engines in any state."""
        return self._replicas.get(destination, ())

    def replicas_in_use(self, destination: str) -> tuple[str, ...]:
        """The hosted engines that have a request of this gateway, or may be sent one."""
        return tuple(
            each.address.replica
            for each in self._watchers
            if each.address.destination == destination
            and (each.running or (self._current.get(each.address) is each and not each.draining))
        )

    def set_catalog(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._catalog_changed.set()
        self._reconcile()

    def set_workers(self, workers: Sequence[WorkerHeartbeat]) -> None:
        if workers != self._workers:
            self._workers = workers
            self._reconcile()

    async def wait_for_loading_engine(self, destination: str) -> None:
        """Waits briefly for the loading engines of a destination to be reported ready.

        A rolling restart stops one engine as soon as the previous one is ready.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(READY_REPORT_SECONDS):
                while any(
                    engine.deployment == destination and engine.status.state == "loading"
                    for _, engine in self._hosted()
                ):
                    await self._reconciled.wait()

    async def follow_dns(self) -> None:
        while True:
            self._catalog_changed.clear()
            urls = list({each.address.configured_url for each in self if not each.address.boot_id})
            resolved = {}
            for url, found in zip(urls, await asyncio.gather(*map(resolve, urls)), strict=True):
                # A name that once had several addresses stays split, so that its last one keeps
                # its place in the index. A failed look-up changes nothing.
                if len(found) > 1 or url in self._resolved:
                    resolved[url] = found or self._resolved[url]
            if resolved != self._resolved:
                self._resolved = resolved
                self._reconcile()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DNS_INTERVAL):
                    await self._catalog_changed.wait()

    async def retire(self) -> None:
        """Closes the endpoints that were removed and have nothing running any more."""
        for endpoint in list(self._watchers):
            if self._current.get(endpoint.address) is not endpoint and not endpoint.running:
                await self._close(endpoint)

    async def close(self) -> None:
        for endpoint in list(self._watchers):
            await self._close(endpoint)

    def _reconcile(self) -> None:
        wanted = addresses(self._catalog, self._workers, self._resolved, self._secret)
        self._current = {
            address: self._current.get(address) or self._open(address)
            for address in dict.fromkeys(wanted)
        }
        self._by_destination = {}
        self._replicas = placed_engines(self._catalog, self._workers)
        draining = set(self._catalog.draining)
        placed = {(each.worker, each.name): each.role for each in self._catalog.placements}
        roles, tiers, followed = {}, {}, {}
        for worker, engine in self._hosted():
            roles[engine.status.url] = placed.get((worker, engine.name), "both")
            figures = engine.status.figures
            tiers[engine.status.url] = figures.kv_capacity_tokens if figures else {}
            followed[engine.status.url] = engine.status.kv_events_id
            if engine.status.state == "stopping":
                draining.add(engine.status.url)
        replaced = [each for each in self._watchers if self._current.get(each.address) is not each]
        for address, endpoint in self._current.items():
            endpoint.running_before = [each.running for each in replaced if each.url == address.url]
            endpoint.draining = address.url in draining or address.configured_url in draining
            endpoint.role = roles.get(address.url, "both")
            endpoint.tier_tokens = tiers.get(address.url, {})
            endpoint.kv_events_id = followed.get(address.url, "") if address.replica else ""
            self._by_destination.setdefault(address.destination, []).append(endpoint)
        self._reconciled.set()
        self._reconciled.clear()
        self._on_change()

    def _hosted(self) -> Iterator[tuple[str, HostedEngine]]:
        return ((worker.name, engine) for worker in self._workers for engine in worker.engines)

    def _open(self, address: Address) -> Endpoint:
        endpoint = Endpoint(address)
        self._watchers[endpoint] = asyncio.ensure_future(self._watch(endpoint))
        return endpoint

    async def _close(self, endpoint: Endpoint) -> None:
        watcher = self._watchers.pop(endpoint)
        watcher.cancel()
        await asyncio.wait([watcher])
        await endpoint.transport.close()
