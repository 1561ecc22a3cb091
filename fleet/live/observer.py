"""Reads the bus to keep the tree mirrors current, and to classify cache misses."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress

from bus.cache import SendSnapshot
from bus.link import BusError, Link
from bus.misses import MissEvidence, Verdict
from bus.runtimes import ACE
from bus.topics import COMMANDS, INDEX, TREES
from fleet.endpoints.status import Presence
from fleet.live.estimates import Estimates
from fleet.live.queues import queue_views
from fleet.live.thrash import ThrashDetector
from fleet.live.traffic import traffic
from fleet.live.tree_mirrors import TreeMirrors
from fleet.misses.classifier import classify_forever
from fleet.misses.history import History

_POLL_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 1.0
_GRACE_SECONDS = 3.0  # an engine's first report may come before the heartbeat that names it


class Observer:
    def __init__(self, link: Link, tree_mirrors: TreeMirrors) -> None:
        self._link = link
        self._tree_mirrors = tree_mirrors
        self._estimates = Estimates()
        self._history = History()
        self._thrash = ThrashDetector()
        self._seen_at: dict[str, float] = {}
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._mirror_engines())
            tasks.create_task(self._estimate_others())
            tasks.create_task(self._poll_presence())
            tasks.create_task(classify_forever(self._link, self._history, self._record_verdict))

    async def _mirror_engines(self) -> None:
        async for reports in self._link.follow(TREES, replay=False):
            for report in reports:
                self._seen_at[report.endpoint] = time.monotonic()
                if not self._tree_mirrors.apply(report, exact=True):
                    await self._ask_for_snapshots([report.endpoint])

    async def _estimate_others(self) -> None:
        async for index_events in self._link.follow(INDEX, replay=True):
            for event in index_events:
                self._history.apply(event)
            for report in self._estimates.apply(index_events):
                self._tree_mirrors.apply(report, exact=False)
            await asyncio.sleep(0)  # a replay is long, and the gateway may share this loop

    def _record_verdict(self, served: MissEvidence, verdict: Verdict) -> None:
        traffic.add(served)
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
        hosted = {e.status.url: e.deployment for e in engines if e.runtime == ACE}
        checks = [check for check in presence.checks() if check.engine != ACE]
        outside = {check.url: check.destination for check in checks if check.url not in hosted}
        now = time.monotonic()
        self._seen_at |= dict.fromkeys(hosted | outside, now)
        self._tree_mirrors.set_destinations(hosted | outside)
        self._tree_mirrors.set_thrashing(self._thrash.warnings(time.time()))
        self._tree_mirrors.set_queues(queue_views(presence.gateways))
        for url in [url for url, at in self._seen_at.items() if now - at > _GRACE_SECONDS]:
            self._forget(url)
        for report in self._estimates.show(outside, hosted):
            self._tree_mirrors.apply(report, exact=False)
        mirrors = self._tree_mirrors.mirrors
        synced = {url for url, each in mirrors.items() if each.synced and each.summary.exact}
        await self._ask_for_snapshots(hosted.keys() - synced)

    def _forget(self, url: str) -> None:
        del self._seen_at[url]
        self._asked_at.pop(url, None)
        self._estimates.hide(url)
        cache = self._history.cache(url)
        if cache.exact:  # the engine stopped, and lost its cache
            cache.restarted(time.time())
        if url in self._tree_mirrors.mirrors:
            self._tree_mirrors.forget(url)

    async def _ask_for_snapshots(self, urls: Iterable[str]) -> None:
        now = time.monotonic()
        due = [url for url in urls if now - self._asked_at.get(url, -math.inf) > _ASK_AGAIN_SECONDS]
        if due:
            self._asked_at |= dict.fromkeys(due, now)
            with suppress(BusError):  # the next poll asks again
                await self._link.publish(COMMANDS, [SendSnapshot(endpoint=url) for url in due])
