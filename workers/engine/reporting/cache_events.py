"""Publish the cache's contents on the bus, and apply its commands. No step waits for Redis."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from bus.cache import CloseSession, Flush, IndexEvent, MarksReport, SendSnapshot, TreeReport, Unpin
from bus.link import BusError, Link
from bus.publisher import MARKS_DELAY_SECONDS, TREE_DELAY_SECONDS, Publisher
from bus.topics import COMMANDS, FLUSHES, INDEX, TREES, WORKERS
from workers.engine.engine import Engine

PRESENCE_SECONDS = 1.0  # at shutdown, the longest wait for the list of other engines
CATCH_UP_SECONDS = 2.0  # at start-up, the longest wait for missed flushes


class CacheReporter:
    def __init__(
        self, engine: Engine, link: Link, *, endpoint: str, boot_id: str, deployment: str
    ) -> None:
        self._engine = engine
        self._link = link
        self._endpoint = endpoint
        self._boot_id = boot_id
        self._deployment = deployment
        self._mark_numbers, self._tree_numbers = count(), count()
        self._pins: dict[str, int] = {}
        self._flushed = False  # since the last report of marks
        self._publishers: tuple[Publisher[Any], ...] = (
            Publisher(link, INDEX, self._marks_report, MARKS_DELAY_SECONDS),
            Publisher(link, TREES, self._tree_report, TREE_DELAY_SECONDS),
        )
        engine.on_change = engine.cache.on_change = self._wake

    async def catch_up(self) -> None:
        """Applies the flushes that the disk tier missed. If Redis is down, `run` does so later."""
        with suppress(BusError, TimeoutError):
            async with asyncio.timeout(CATCH_UP_SECONDS):
                entries = await self._link.oldest(FLUSHES, FLUSHES.max_entries)
            for _, flushes in entries:
                self._flush(flushes)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_commands())
            tasks.create_task(self._follow_flushes())
            for publisher in self._publishers:
                tasks.create_task(publisher.run())

    async def hand_over_prefixes(self, seconds: float) -> None:
        """Hands recent prefixes to the deployment's other replicas, if there are any."""
        try:
            async with asyncio.timeout(PRESENCE_SECONDS):
                workers = await self._link.present(WORKERS)
        except (BusError, TimeoutError):
            return
        ready = {
            engine.status.url
            for worker in workers
            for engine in worker.engines
            if engine.deployment == self._deployment and engine.status.state == "ready"
        }
        siblings = sorted(ready - {self._endpoint})
        await self._engine.cache.peers.hand_over_prefixes(self._endpoint, siblings, seconds)

    async def _follow_commands(self) -> None:
        async for commands in self._link.follow(COMMANDS, replay=False):
            for command in commands:
                match command:
                    case SendSnapshot() if command.endpoint == self._endpoint:
                        self._wake(whole=True)
                    case Unpin():
                        self._engine.cache.retention.unpin(command.name)
                    case CloseSession():
                        self._engine.cache.retention.close_session(command.name)
            self._wake()

    async def _follow_flushes(self) -> None:
        async for flushes in self._link.follow(FLUSHES, replay=True):
            self._flush(flushes)
            self._wake()

    def _flush(self, flushes: Sequence[Flush]) -> None:
        cache = self._engine.cache
        for flush in flushes:
            if (
                flush.destination in (None, self._deployment)
                and flush.flush_id not in cache.flushes
            ):
                cache.flushes.append(flush.flush_id)
                cache.flush(flush.tenant)
                self._flushed = True

    def _wake(self, *, whole: bool = False) -> None:
        for publisher in self._publishers:
            publisher.wake(whole=whole)

    def _marks_report(self, whole: bool) -> IndexEvent | None:
        marks = self._engine.cache.marks
        dropped, held = marks.changes()
        flushed, self._flushed = self._flushed, False
        if whole:
            dropped, held = (), marks.everything()
        elif not (dropped or held):
            return None
        return MarksReport(
            **self._common_fields(self._mark_numbers, whole),
            dropped=dropped,
            held=held,
            flushed=flushed,
        )

    def _tree_report(self, whole: bool) -> TreeReport | None:
        cache = self._engine.cache
        changes = cache.journal.changes(whole=whole)
        pins_before, self._pins = self._pins, cache.retention.pins
        pins_due = whole or self._pins != pins_before
        if not (pins_due or changes.nodes or changes.events or changes.requests):
            return None
        return TreeReport(
            **self._common_fields(self._tree_numbers, whole),
            capacity_tokens=cache.capacity,
            nodes=changes.nodes,
            removed=changes.removed,
            events=changes.events,
            requests=changes.requests,
            pins=self._pins if pins_due else None,
        )

    def _common_fields(self, numbers: "count[int]", whole: bool) -> dict[str, Any]:
        return {
            "endpoint": self._endpoint,
            "boot_id": self._boot_id,
            "sequence": next(numbers),
            "whole": whole,
            "at": time.time(),
        }
