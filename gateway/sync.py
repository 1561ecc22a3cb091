"""Keeps a replica in step with the fleet through Redis, off the path of any request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from bus.cache import Load, SendSnapshot
from bus.link import BusError, Link
from bus.presence import WorkerHeartbeat
from bus.topics import CATALOG, COMMANDS, GATEWAYS, INDEX, WORKERS
from gateway.state import Replica

RETRY_SECONDS = 0.25
HEARTBEAT_SECONDS = 0.4
USAGE_SECONDS = 0.5
USAGE_PAUSE = 0.05  # between deliveries; a gateway that is killed takes this much usage with it
FACTS_PER_ENTRY = 32  # with the stream's cap, this bounds what a new replica must replay
# News goes out at once, up to BURST times; in a rush, once every BUSY_PAUSE.
BURST = 2000
BUSY_PAUSE = 0.02
LONE_PAUSE = 0.1  # with no other gateway, only the live view is waiting
FORGET_SECONDS = 60.0
FAREWELL_SECONDS = 3.0

log = logging.getLogger(__name__)


class Sync:
    def __init__(self, replica: Replica, link: Link) -> None:
        self._replica = replica
        self._link = link
        self._tasks: list[asyncio.Task[None]] = []
        self._alone = False
        self._in_touch = False
        self._workers: dict[str, WorkerHeartbeat] = {}
        self._distrust_roster_until = 0.0
        self._strangers: set[str] = set()

    def start(self) -> None:
        replica = self._replica
        replica.has_news.set()  # a first Load tells the others that they have company
        jobs: list[tuple[Callable[[], Awaitable[None]], float]] = [
            (self._follow_index, RETRY_SECONDS),
            (self._follow_catalog, RETRY_SECONDS),
            (replica.endpoints.follow_dns, RETRY_SECONDS),
            (self._publish_news, RETRY_SECONDS),
            (self._exchange_heartbeats, HEARTBEAT_SECONDS),
            (self._deliver_usage, USAGE_PAUSE),
            (lambda: replica.served.deliver(self._link), USAGE_SECONDS),
            (self._tidy, 1.0),
            (self._forget_strangers, FORGET_SECONDS),
        ]
        self._tasks = [asyncio.create_task(_repeat(job, pause)) for job, pause in jobs]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        try:
            async with asyncio.timeout(FAREWELL_SECONDS):
                await self._replica.usage.deliver(self._link)
                while self._replica.usage.has_news.is_set():
                    await self._replica.usage.deliver(self._link)
                await self._replica.served.deliver(self._link)
                await self._publish()
                await self._link.withdraw(GATEWAYS, self._replica.name)
        except (BusError, TimeoutError):
            if kept := self._replica.usage.kept:
                log.warning("Redis is away, so up to %d usage records end here.", kept)
        await self._replica.endpoints.close()
        with contextlib.suppress(BusError):
            await self._link.close()

    async def _follow_catalog(self) -> None:
        if self._replica.rulebook is None:
            await self._exchange_heartbeats()  # or it would be ready, and know of no hosted engine
        async for catalogs in self._link.follow(CATALOG, replay=True):
            self._replica.set_catalog(catalogs[-1])

    async def _follow_index(self) -> None:
        replica = self._replica
        async for facts in self._link.follow(INDEX, replay=True):
            if isinstance(facts[0], Load) and facts[0].gateway == replica.name:
                continue
            for fact in facts:
                replica.index.fold(fact)
                if isinstance(fact, Load):
                    self._alone = False
                    replica.loads.hear(fact, time.time())
            await asyncio.sleep(0)  # a long replay must not hold up requests

    async def _publish_news(self) -> None:
        allowance, since = float(BURST), time.monotonic()
        while True:
            await self._replica.has_news.wait()
            now = time.monotonic()
            allowance, since = min(BURST, allowance + (now - since) / BUSY_PAUSE) - 1, now
            if self._alone or allowance < 0:
                await asyncio.sleep(LONE_PAUSE if self._alone else BUSY_PAUSE)
                allowance = max(allowance, -1)
            await self._publish()

    async def _publish(self) -> None:
        """Each entry begins with a Load, by which a gateway knows its own."""
        replica = self._replica
        replica.has_news.clear()
        replica.index.catch_up()
        facts = list(replica.unsent)
        replica.unsent.clear()
        entries = [
            [replica.loads.share(time.time()), *facts[start : start + FACTS_PER_ENTRY]]
            for start in range(0, len(facts) or 1, FACTS_PER_ENTRY)
        ]
        await self._link.publish_each(INDEX, entries)

    async def _deliver_usage(self) -> None:
        usage = self._replica.usage
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(USAGE_SECONDS):
                await usage.has_news.wait()
        await usage.deliver(self._link)

    async def _exchange_heartbeats(self) -> None:
        link, replica = self._link, self._replica
        unbroken, self._in_touch = self._in_touch, False
        workers = {heartbeat.name: heartbeat for heartbeat in await link.present(WORKERS)}
        peers = [each for each in await link.present(GATEWAYS) if each.name != replica.name]
        self._alone = not peers
        replica.hear_of_hangs(peers)
        remembered = await link.announce(GATEWAYS, replica.name, replica.heartbeat())
        self._in_touch = True
        if self._workers and not (unbroken and remembered):
            # Redis was away or has lost our heartbeat, so it may lack those of living workers.
            self._distrust_roster_until = time.monotonic() + WORKERS.lifetime_seconds
        if time.monotonic() < self._distrust_roster_until:
            workers = self._workers | workers
        self._workers = workers
        replica.endpoints.set_workers([workers[name] for name in sorted(workers)])

    async def _tidy(self) -> None:
        replica, now = self._replica, time.time()
        replica.loads.expire(now)
        replica.index.expire(now)
        replica.uploads.expire()
        if replica.loads.busy:
            replica.has_news.set()
        await replica.endpoints.retire()
        if behind := replica.out_of_step():
            await self._link.publish(COMMANDS, [SendSnapshot(endpoint=url) for url in behind])

    async def _forget_strangers(self) -> None:
        """Drops the index of each endpoint that was in no destination twice in a row."""
        index = self._replica.index
        strangers = index.endpoints.keys() - {each.url for each in self._replica.endpoints}
        for url in strangers & self._strangers:
            index.forget(url)
        self._strangers = strangers


async def _repeat(job: Callable[[], Awaitable[None]], pause: float) -> None:
    while True:
        try:
            await job()
        except BusError:
            pass  # the stream readers have said so once
        except Exception:
            log.exception("A background job failed, and will run again.")
        await asyncio.sleep(pause)
