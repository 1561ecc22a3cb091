"""Watches one endpoint: what it is, whether it is there, and whether it makes progress."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from bus.cache import Restarted
from gateway.endpoints.canary import send_canary
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.health import Work
from gateway.endpoints.identify import NO_SUCH_PAGE, Identity, identify
from gateway.upstream import Unreachable, UpstreamError, UpstreamTimeout
from gateway.upstream.server_info import POOL_READERS, read_metrics

TICK_SECONDS = 0.25
UP_INTERVAL = 1.0
DOWN_INTERVAL = 0.25
CLOUD_UP_INTERVAL = 300.0
CLOUD_DOWN_INTERVAL = 15.0
CHECK_SECONDS = 3.0
MISSES_TO_FAIL = 2
LISTING_INTERVAL = 10.0
METRICS_INTERVAL = 2.0
IDLE_METRICS_INTERVAL = 5.0
NO_METRICS_INTERVAL = 60.0
PAGE_BYTES = 8 << 20

_MODELS = "/v1/models"


class Prober:
    def __init__(
        self,
        endpoint: Endpoint,
        fleet_in_flight: Callable[[], int],
        on_restart: Callable[[Restarted], None],
    ) -> None:
        """`fleet_in_flight` counts the endpoint's requests from all gateways."""
        self._endpoint = endpoint
        self._health = endpoint.health
        self._fleet_in_flight = fleet_in_flight
        self._on_restart = on_restart
        self._lacks_health_page = False
        self._misses = 0
        self._next_listing = 0.0
        self._knows_pool = False
        self._started: float | None = None  # by the engine's clock
        self._metrics_read_at = 0.0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._check_pages())
            tasks.create_task(self._follow_metrics())
            await self._watch_requests(tasks)

    async def _watch_requests(self, tasks: asyncio.TaskGroup) -> None:
        endpoint, health = self._endpoint, self._health
        canary: asyncio.Task[None] | None = None
        while True:
            running, in_fleet = list(endpoint.running), self._fleet_in_flight()
            streams = sum(request.is_stream for request in running)
            prefill_tokens = max((request.prefill_tokens for request in running), default=0)
            health.tick(Work(len(running), streams >= in_fleet, prefill_tokens))
            for request in running:
                request.check_timeouts(time.monotonic())
            if (canary is None or canary.done()) and health.wants_canary():
                canary = tasks.create_task(send_canary(endpoint))
            endpoint.transport.close_idle()
            await asyncio.sleep(TICK_SECONDS if running or not health.up else UP_INTERVAL)

    async def _check_pages(self) -> None:
        endpoint, health = self._endpoint, self._health
        while True:
            try:
                await self._describe()
                await self._check_health()
            except UpstreamError as error:
                self._missed(error)
            else:
                self._misses = 0
                health.check_passed()
                if health.refused_at is not None:
                    self._on_restart(Restarted(endpoint=endpoint.url, at=health.refused_at))
                    health.refused_at = None
            endpoint.probed.set()
            await self._until_next_check()

    async def _until_next_check(self) -> None:
        health = self._health
        if not self._endpoint.is_cloud:
            await asyncio.sleep(UP_INTERVAL if health.up else DOWN_INTERVAL)
            return
        for _ in range(round(CLOUD_UP_INTERVAL / CLOUD_DOWN_INTERVAL)):
            await asyncio.sleep(CLOUD_DOWN_INTERVAL)
            if self._misses or not health.up:
                return

    def _missed(self, error: UpstreamError) -> None:
        endpoint, health = self._endpoint, self._health
        is_generating = endpoint.running and health.silent_seconds < CHECK_SECONDS
        if isinstance(error, UpstreamTimeout) and is_generating:
            return
        self._misses += 1
        self._next_listing, self._knows_pool = 0.0, False  # another engine may take its place
        if isinstance(error, Unreachable) and error.refused:
            health.refused(time.time())
        elif self._misses >= MISSES_TO_FAIL or not endpoint.probed.is_set():
            health.check_failed(str(error))

    async def _describe(self) -> None:
        if time.monotonic() < self._next_listing:
            return
        endpoint = self._endpoint
        try:
            found = await identify(endpoint.address, endpoint.api_paths, self._fetch)
        except Unreachable:
            raise
        except UpstreamError:
            found = Identity(0, None, {}, ())  # the health check has the last word
        endpoint.set_dialect(found.dialect or endpoint.dialect)
        if found.status == 200:
            # A cloud serves names that it does not list, such as Azure's deployments.
            endpoint.models = {} if endpoint.is_cloud else found.models
            endpoint.adapters = dict(found.adapters)
        if found.models:
            endpoint.api_paths = found.api_paths
        if endpoint.is_cloud and not endpoint.locked_pages:
            self._health.key_accepted()
        if found.status < 500 or found.status in NO_SUCH_PAGE:
            self._next_listing = time.monotonic() + LISTING_INTERVAL
        endpoint.probed.set()
        with contextlib.suppress(UpstreamError):
            await self._read_pool()

    async def _read_pool(self) -> None:
        endpoint, path = self._endpoint, self._endpoint.dialect.pool_path
        if not path or self._knows_pool:
            return
        pool = POOL_READERS[path]((await self._fetch(path))[1])
        endpoint.capacity_tokens = endpoint.address.capacity_tokens or pool.capacity_tokens
        endpoint.max_input_tokens, endpoint.slots = pool.max_input_tokens, pool.slots
        self._knows_pool = any(pool)

    async def _check_health(self) -> None:
        endpoint, path = self._endpoint, self._endpoint.dialect.health_path
        if endpoint.is_cloud:
            return  # it has answered for its list of models
        if self._lacks_health_page or path == _MODELS:
            path = f"{endpoint.api_paths[0]}/models"
        status, _ = await self._fetch(path)
        if status in NO_SUCH_PAGE:
            self._lacks_health_page = True
        elif status >= 500:
            raise UpstreamError(f"{path} answered {status}")

    async def _follow_metrics(self) -> None:
        """An idle engine is left alone, unless its metrics tell of restarts: it may be asleep."""
        endpoint = self._endpoint
        await endpoint.probed.wait()
        attempts_seen, idle_read_at = -1, 0.0
        while True:
            is_in_use = endpoint.running or endpoint.attempts != attempts_seen
            is_due = self._started and time.monotonic() >= idle_read_at
            interval = METRICS_INTERVAL
            if endpoint.dialect.progress_counters and (is_in_use or is_due):
                attempts_seen = endpoint.attempts
                idle_read_at = time.monotonic() + IDLE_METRICS_INTERVAL
                with contextlib.suppress(UpstreamError):
                    status, body = await self._fetch("/metrics")
                    self._apply_metrics(body)
                    if status in NO_SUCH_PAGE:
                        interval = NO_METRICS_INTERVAL
            await asyncio.sleep(interval)

    def _apply_metrics(self, body: bytes) -> None:
        endpoint, now = self._endpoint, time.time()
        metrics = read_metrics(body, endpoint.dialect.progress_counters)
        if metrics.progress is not None:
            self._health.counted(metrics.progress)
        if self._started and metrics.started and metrics.started != self._started:
            at = min(max(metrics.started, self._metrics_read_at), now)  # its clock may be off
            self._on_restart(Restarted(endpoint=endpoint.url, at=at))
            self._next_listing, self._knows_pool = 0.0, False
        self._started, self._metrics_read_at = metrics.started or self._started, now

    async def _fetch(self, path: str) -> tuple[int, bytes]:
        status, body = await self._endpoint.transport.fetch(
            path, None, seconds=CHECK_SECONDS, limit=PAGE_BYTES
        )
        locked_pages = self._endpoint.locked_pages
        if status not in (401, 403):
            locked_pages.discard(path)
        elif path not in locked_pages:
            locked_pages.add(path)
            self._health.suspect()  # a key may allow requests and not this page
        return status, body
