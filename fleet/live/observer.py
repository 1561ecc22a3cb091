"""Reads the bus to keep the tree mirrors current, and to classify cache misses."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import closing, suppress

from django.db import Error as DatabaseError

from bus.cache import SendSnapshot
from bus.link import BusError, Link
from bus.misses import MissEvidence, Verdict
from bus.runtimes import ACE
from bus.topics import COMMANDS, INDEX, TREES
from fleet.db.thread import SqlThread
from fleet.endpoints.status import Presence
from fleet.live import memory
from fleet.live.estimates import Estimates
from fleet.live.queues import queue_views
from fleet.live.traffic import traffic
from fleet.live.tree_mirrors import Names, TreeMirrors
from fleet.misses.classifier import Classifier

_POLL_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 1.0
_GRACE_SECONDS = 3.0  # an engine's first report may come before the heartbeat that names it
_SAVE_SECONDS = 2.0
_SAVED_BYTES_PER_SECOND = 100_000  # so a larger memory is saved less often
_STOP_SECONDS = 2.0


async def observe(link: Link, tree_mirrors: TreeMirrors) -> None:
    """Runs the observer from what it knew when it last ran, and saves that as it goes."""
    with closing(SqlThread("observer")) as sql:
        known = await sql.call(memory.load)
        while True:
            with suppress(BusError):
                await known.resume(link)
                break
            await asyncio.sleep(_POLL_SECONDS)
        await Observer(link, tree_mirrors, known, sql).run()


class Observer:
    def __init__(
        self, link: Link, tree_mirrors: TreeMirrors, known: memory.Memory, sql: SqlThread
    ) -> None:
        self._link = link
        self._tree_mirrors = tree_mirrors
        self._memory = known
        self._sql = sql
        self._estimates = Estimates()
        self._history = known.history
        self._thrash = known.thrash
        self._classifier = Classifier(link, known.history, self._record_verdict)
        self._seen_at: dict[str, float] = {}
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._mirror_engines())
                tasks.create_task(self._follow_index())
                tasks.create_task(self._poll_presence())
                tasks.create_task(self._classifier.run())
                tasks.create_task(self._keep_saving())
        finally:
            await self._save_at_stop()

    async def _keep_saving(self) -> None:
        saved_entry = None
        while True:
            size = 0
            if saved_entry != self._history.last_entry:
                entry, packed = self._history.last_entry, self._memory.packed(complete=False)
                size = len(packed)
                with suppress(DatabaseError):  # the next round tries again
                    await self._sql.call(memory.save, packed)
                    saved_entry = entry
                del packed
            await asyncio.sleep(max(_SAVE_SECONDS, size / _SAVED_BYTES_PER_SECOND))

    async def _save_at_stop(self) -> None:
        complete = False
        with suppress(BusError, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._classifier.finish()
            complete = True
        with suppress(DatabaseError, TimeoutError):  # the next start says what it does not know
            async with asyncio.timeout(_STOP_SECONDS):
                await self._sql.call(memory.save, self._memory.packed(complete=complete))

    async def _mirror_engines(self) -> None:
        async for reports in self._link.follow(TREES, replay=False):
            for report in reports:
                self._seen_at[report.endpoint] = time.monotonic()
                if not self._tree_mirrors.apply(report, exact=True):
                    await self._ask_for_snapshots([report.endpoint])

    async def _follow_index(self) -> None:
        async for index_events in self._link.follow(INDEX, replay=True):
            for event in index_events:
                self._history.apply(event)
            for report in self._estimates.apply(index_events):
                self._tree_mirrors.apply(report, exact=False)
            self._show_hit_counts(self._memory.hit_counts.apply(index_events))
            await asyncio.sleep(0)  # a replay is long, and the gateway may share this loop

    def _show_hit_counts(self, urls: Iterable[str]) -> None:
        for url in urls:
            self._tree_mirrors.set_hit_counts(url, self._memory.hit_counts.of(url))

    def _record_verdict(self, served: MissEvidence, verdict: Verdict) -> None:
        traffic.add(served, verdict)
        self._thrash.served(served.endpoint, served.ended_at, served.prompt_tokens or 0)
        if verdict.reason == "evicted":
            self._thrash.missed(verdict.diagnosis.holder, served.at, verdict.lost_tokens)

    async def _poll_presence(self) -> None:
        while True:
            try:
                presence = await Presence.read(self._link)
            except BusError:
                self._handle_outage()
            else:
                await self._update_endpoints(presence)
            await asyncio.sleep(_POLL_SECONDS)

    def _handle_outage(self) -> None:
        for url, mirror in self._tree_mirrors.mirrors.items():
            self._seen_at[url] = time.monotonic()
            if mirror.summary.exact:
                mirror.mark_unsynced()  # an idle engine sends no report that would reveal the gap

    async def _update_endpoints(self, presence: Presence) -> None:
        engines = [engine for engine in presence.engines() if engine.status.state == "ready"]
        reported = [e for e in engines if e.runtime == ACE or e.status.kv_events_id]
        hosted = {engine.status.url: engine.deployment for engine in reported}
        checks = [check for check in presence.checks() if check.engine != ACE]
        checks = [check for check in checks if check.task == "generate"]  # an encoder has no cache
        outside = {check.url: check.destination for check in checks if check.url not in hosted}
        now = time.monotonic()
        self._seen_at |= dict.fromkeys(hosted | outside, now)
        replicas = self._follow_replicas(presence)
        names = {
            url: Names(each, replicas.get(url, "")) for url, each in (hosted | outside).items()
        }
        self._tree_mirrors.set_names(names)
        traffic.set_endpoints(hosted | outside, time.time())
        self._tree_mirrors.set_thrashing(self._thrash.warnings(time.time()))
        self._tree_mirrors.set_queues(queue_views(presence.gateways))
        for url in [url for url, at in self._seen_at.items() if now - at > _GRACE_SECONDS]:
            self._forget(url)
        for report in self._estimates.show(outside, hosted):
            self._tree_mirrors.apply(report, exact=False)
        mirrors = self._tree_mirrors.mirrors
        self._show_hit_counts(mirrors)
        synced = {url for url, each in mirrors.items() if each.synced and each.summary.exact}
        await self._ask_for_snapshots(hosted.keys() - synced)

    def _follow_replicas(self, presence: Presence) -> dict[str, str]:
        """Tells the history which replicas run, and returns their names by URL."""
        caches, running = self._history.caches, {}
        for engine in presence.engines():
            if engine.status.state in ("ready", "stopping"):
                running[engine.status.url] = engine.name
                if engine.runtime != ACE and not engine.status.kv_events_id:
                    caches.at(engine.status.url).boot_id = ""  # its evictions are inferred
            elif cache := caches.of_replica(engine.name):
                cache.restarted(time.time())
        caches.running_replicas = running
        return running

    def _forget(self, url: str) -> None:
        del self._seen_at[url]
        self._asked_at.pop(url, None)
        self._estimates.hide(url)
        if url in self._tree_mirrors.mirrors:
            self._tree_mirrors.forget(url)

    async def _ask_for_snapshots(self, urls: Iterable[str]) -> None:
        now = time.monotonic()
        due = [url for url in urls if now - self._asked_at.get(url, -math.inf) > _ASK_AGAIN_SECONDS]
        if due:
            self._asked_at |= dict.fromkeys(due, now)
            with suppress(BusError):  # the next poll asks again
                await self._link.publish(COMMANDS, [SendSnapshot(endpoint=url) for url in due])
