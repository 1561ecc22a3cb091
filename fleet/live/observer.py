"""Follows the bus, keeps the forest equal to what the endpoints hold, and has misses judged."""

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
from fleet.live.forest import Forest
from fleet.live.thrash import ThrashWatch
from fleet.live.traffic import traffic
from fleet.misses.classifier import judge_forever
from fleet.misses.history import History

_ROLL_CALL_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 1.0
_GRACE_SECONDS = 3.0  # an engine's first report may come before the heartbeat that names it


class Observer:
    def __init__(self, link: Link, forest: Forest) -> None:
        self._link = link
        self._forest = forest
        self._estimates = Estimates()
        self._history = History()
        self._thrash = ThrashWatch()
        self._seen_at: dict[str, float] = {}
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._mirror_engines())
            tasks.create_task(self._estimate_others())
            tasks.create_task(self._call_roll())
            tasks.create_task(judge_forever(self._link, self._history, self._note))

    async def _mirror_engines(self) -> None:
        async for reports in self._link.follow(TREES, replay=False):
            for report in reports:
                self._seen_at[report.endpoint] = time.monotonic()
                if any(event.reason == "flushed" for event in report.events):
                    self._thrash.flushed(report.endpoint, report.at)
                if not self._forest.apply(report, exact=True):
                    await self._ask_for_snapshots([report.endpoint])

    async def _estimate_others(self) -> None:
        async for facts in self._link.follow(INDEX, replay=True):
            for fact in facts:
                self._history.hear(fact)
            for report in self._estimates.fold(facts):
                self._forest.apply(report, exact=False)
            await asyncio.sleep(0)  # a replay is long, and the gateway may share this loop

    def _note(self, served: MissEvidence, verdict: Verdict) -> None:
        traffic.add(served)
        self._thrash.served(served.endpoint, served.ended_at, served.prompt_tokens or 0)
        if verdict.reason == "evicted":
            holder, idle = verdict.diagnosis.holder, verdict.diagnosis.idle_seconds or 0.0
            self._thrash.missed(holder, served.at, verdict.lost_tokens, idle)

    async def _call_roll(self) -> None:
        while True:
            try:
                presence = await Presence.read(self._link)
            except BusError:
                self._hold_through_outage()
            else:
                await self._take_stock(presence)
            await asyncio.sleep(_ROLL_CALL_SECONDS)

    def _hold_through_outage(self) -> None:
        for url, mirror in self._forest.mirrors.items():
            self._seen_at[url] = time.monotonic()
            if mirror.summary.exact:
                mirror.lose_step()  # an idle engine would never show what was lost

    async def _take_stock(self, presence: Presence) -> None:
        engines = [engine for engine in presence.engines() if engine.status.state == "ready"]
        hosted = {e.status.url: e.deployment for e in engines if e.runtime == ACE}
        checks = [check for check in presence.checks() if check.engine != ACE]
        outside = {check.url: check.destination for check in checks if check.url not in hosted}
        now = time.monotonic()
        self._seen_at |= dict.fromkeys(hosted | outside, now)
        self._forest.name(hosted | outside)
        self._forest.warn(self._thrash.warnings(time.time()))
        for url in [url for url, at in self._seen_at.items() if now - at > _GRACE_SECONDS]:
            self._forget(url)
        for report in self._estimates.show(outside, hosted):
            self._forest.apply(report, exact=False)
        mirrors = self._forest.mirrors
        in_step = {url for url, each in mirrors.items() if each.in_step and each.summary.exact}
        await self._ask_for_snapshots(hosted.keys() - in_step)

    def _forget(self, url: str) -> None:
        del self._seen_at[url]
        self._asked_at.pop(url, None)
        self._estimates.hide(url)
        if (cache := self._history.cache(url)).exact:  # it has stopped, and its cache with it
            cache.restarted(time.time())
        if url in self._forest.mirrors:
            self._forest.forget(url)

    async def _ask_for_snapshots(self, urls: Iterable[str]) -> None:
        now = time.monotonic()
        due = [url for url in urls if now - self._asked_at.get(url, -math.inf) > _ASK_AGAIN_SECONDS]
        if due:
            self._asked_at |= dict.fromkeys(due, now)
            with suppress(BusError):  # the next roll call asks again
                await self._link.publish(COMMANDS, [SendSnapshot(endpoint=url) for url in due])
