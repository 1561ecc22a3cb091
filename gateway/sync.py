"""Keeps a gateway's state in sync with the fleet through Redis, off the path of any request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from itertools import count

from msgspec import structs

from bus.cache import Load, SendSnapshot
from bus.link import BusError, Link
from bus.presence import GatewayDemand, WorkerHeartbeat
from bus.topics import CATALOG, COMMANDS, DEMAND, GATEWAYS, INDEX, WORKERS
from gateway.state import GatewayState
from gateway.telemetry import refusals

RETRY_SECONDS = 0.25
HEARTBEAT_SECONDS = 0.4
DEMAND_PAUSE = 0.05
QUEUE_UPDATE_SECONDS = 0.25
USAGE_SECONDS = 0.5
USAGE_PAUSE = 0.05  # between deliveries; a gateway that is killed takes this much usage with it
FINISHED_PAUSE = 0.1
EVENTS_PER_ENTRY = 32  # with the stream's cap, this bounds what a new gateway must replay
# Token bucket for publishes: BURST deep, refilled by one every BUSY_PAUSE.
BURST = 2000
BUSY_PAUSE = 0.02
ALONE_PAUSE = 0.1  # with no other gateway, only the live view is waiting
FORGET_SECONDS = 60.0
SHUTDOWN_FLUSH_SECONDS = 3.0

log = logging.getLogger(__name__)


class Sync:
    def __init__(self, state: GatewayState, link: Link) -> None:
        self._state = state
        self._link = link
        self._tasks: list[asyncio.Task[None]] = []
        self._alone = False
        self._replaying = True  # until the index stream gives back this gateway's first entry
        self._entries = count()
        self._connected = False
        self._workers: dict[str, WorkerHeartbeat] = {}
        self._keep_absent_workers_until = 0.0
        self._unknown_endpoints: set[str] = set()

    def start(self) -> None:
        state = self._state
        state.needs_publish.set()  # a first Load tells the other gateways of this one
        jobs: list[tuple[Callable[[], Awaitable[None]], float]] = [
            (self._follow_index, RETRY_SECONDS),
            (self._follow_catalog, RETRY_SECONDS),
            (state.endpoints.follow_dns, RETRY_SECONDS),
            (self._publish_events, RETRY_SECONDS),
            (lambda: state.budgets.follow_stored(self._link), RETRY_SECONDS),
            (lambda: state.budgets.follow_reports(self._link), RETRY_SECONDS),
            (lambda: state.budgets.send_reports(self._link), RETRY_SECONDS),
            (self._exchange_heartbeats, HEARTBEAT_SECONDS),
            (self._announce_demand, DEMAND_PAUSE),
            (self._deliver_usage, USAGE_PAUSE),
            (state.refusals.flush, refusals.FLUSH_SECONDS),
            (lambda: state.miss_evidence.deliver(self._link), USAGE_SECONDS),
            (lambda: state.finished_requests.deliver(self._link), FINISHED_PAUSE),
            (self._update_queues, QUEUE_UPDATE_SECONDS),
            (self._expire, 1.0),
            (self._forget_unknown_endpoints, FORGET_SECONDS),
        ]
        self._tasks = [asyncio.create_task(_repeat(job, pause)) for job, pause in jobs]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._state.refusals.flush()
        try:
            async with asyncio.timeout(SHUTDOWN_FLUSH_SECONDS):
                await self._state.usage.deliver_all(self._link)
                await self._state.budgets.send_last_report(self._link)
                await self._state.miss_evidence.deliver(self._link)
                await self._publish()
                await self._link.withdraw(GATEWAYS, self._state.name)
                await self._link.withdraw(DEMAND, self._state.name)
        except (BusError, TimeoutError):
            if kept := self._state.usage.kept:
                log.warning("Redis is away, so up to %d usage records end here.", kept)
        await self._state.endpoints.close()
        with contextlib.suppress(BusError):
            await self._link.close()

    async def _follow_catalog(self) -> None:
        if self._state.routing_table is None:
            await self._exchange_heartbeats()  # so that a ready gateway knows the hosted engines
        async for catalogs in self._link.follow(CATALOG, replay=True):
            self._state.set_catalog(catalogs[-1])

    async def _follow_index(self) -> None:
        state = self._state
        async for events in self._link.follow(INDEX, replay=True):
            if isinstance(events[0], Load) and events[0].gateway == state.name:
                self._replaying = False
                continue
            for event in events:
                state.index.apply(event)
                if isinstance(event, Load):
                    self._alone = False
                    state.in_flight.merge_peer(event, time.monotonic(), self._replaying)
            if not self._replaying:
                state.queues.apply_from_peer(events)
            await asyncio.sleep(0)  # a long replay must not hold up requests

    async def _publish_events(self) -> None:
        tokens, since = float(BURST), time.monotonic()
        while True:
            await self._state.needs_publish.wait()
            now = time.monotonic()
            tokens, since = min(BURST, tokens + (now - since) / BUSY_PAUSE) - 1, now
            if self._alone or tokens < 0:
                await asyncio.sleep(ALONE_PAUSE if self._alone else BUSY_PAUSE)
                tokens = max(tokens, -1)
            await self._publish()

    async def _publish(self) -> None:
        """Each entry begins with a Load, by which a gateway knows its own."""
        state = self._state
        state.needs_publish.clear()
        state.index.flush()
        events = list(state.unsent)
        state.unsent.clear()
        if len(events) == state.unsent.maxlen:
            next(self._entries)  # the gap tells the other gateways that events were lost
        starts = range(0, len(events) or 1, EVENTS_PER_ENTRY)
        entries = [
            [self._next_load(start == starts[-1]), *events[start : start + EVENTS_PER_ENTRY]]
            for start in starts
        ]
        await self._link.publish_each(INDEX, entries)

    def _next_load(self, is_last: bool) -> Load:
        """First tokens go in a batch's last entry, so that they never precede their requests."""
        state = self._state
        first_tokens: tuple[str, ...] = ()
        if is_last:
            first_tokens = tuple(state.unsent_first_tokens)
            state.unsent_first_tokens.clear()
        load = state.in_flight.to_load()
        return structs.replace(load, sequence=next(self._entries), first_tokens=first_tokens)

    async def _update_queues(self) -> None:
        self._state.update_queues()

    async def _announce_demand(self) -> None:
        sleeping = self._state.sleeping
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await sleeping.needs_publish.wait()
        sleeping.needs_publish.clear()
        if sleeping.may_sleep:
            await self._link.announce(DEMAND, self._state.name, GatewayDemand(sleeping.demand()))

    async def _deliver_usage(self) -> None:
        usage = self._state.usage
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(USAGE_SECONDS):
                await usage.needs_publish.wait()
        await usage.deliver(self._link)

    async def _exchange_heartbeats(self) -> None:
        link, state = self._link, self._state
        was_connected, self._connected = self._connected, False
        workers = {heartbeat.name: heartbeat for heartbeat in await link.present(WORKERS)}
        peers = [each for each in await link.present(GATEWAYS) if each.name != state.name]
        self._alone = not peers
        remembered = await link.announce(GATEWAYS, state.name, state.heartbeat())
        self._connected = True
        if self._workers and not (was_connected and remembered):
            # Redis was away or has lost our heartbeat, so it may lack those of living workers.
            self._keep_absent_workers_until = time.monotonic() + WORKERS.lifetime_seconds
        if time.monotonic() < self._keep_absent_workers_until:
            workers = self._workers | workers
        self._workers = workers
        state.endpoints.set_workers([workers[name] for name in sorted(workers)])

    async def _expire(self) -> None:
        state = self._state
        state.in_flight.expire(time.monotonic())
        state.index.expire(time.time())
        state.uploads.expire()
        if state.in_flight.busy or state.queues.queued_bytes.total:
            state.needs_publish.set()
        await state.endpoints.retire()
        if behind := state.endpoints_needing_snapshot():
            await self._link.publish(COMMANDS, [SendSnapshot(endpoint=url) for url in behind])

    async def _forget_unknown_endpoints(self) -> None:
        """Drops the index of each endpoint that was in no destination twice in a row."""
        index = self._state.index
        unknown = index.endpoints.keys() - {each.url for each in self._state.endpoints}
        for url in unknown & self._unknown_endpoints:
            index.forget(url)
        self._unknown_endpoints = unknown


async def _repeat(job: Callable[[], Awaitable[None]], pause: float) -> None:
    while True:
        try:
            await job()
        except BusError:
            pass  # the stream readers log an outage, once
        except Exception:
            log.exception("A background job failed, and will run again.")
        await asyncio.sleep(pause)
