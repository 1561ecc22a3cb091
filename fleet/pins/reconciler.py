"""Keeps each pin on every engine that should hold it, and takes it off the others."""

import asyncio
import logging

from django.db import Error as DatabaseError

from bus.cache import Unpin
from bus.link import BusError, Link
from bus.topics import COMMANDS
from fleet.db.thread import SqlThread
from fleet.endpoints.status import Presence
from fleet.live.tree_mirrors import TreeMirrors
from fleet.pins import copies
from fleet.pins.warm_up import warm_up

_PERIOD_SECONDS = 0.5

log = logging.getLogger(__name__)


class PinReconciler:
    """Warms endpoints concurrently. Each endpoint gets one pin at a time, oldest first."""

    def __init__(self, link: Link, tree_mirrors: TreeMirrors, gateway_url: str) -> None:
        self._tree_mirrors = tree_mirrors
        self._link = link
        self._gateway_url = gateway_url
        self._tracker = copies.CopyTracker()
        self._sql = SqlThread("pins")
        self._busy: set[str] = set()  # URLs
        self._in_flight: set[int] = set()  # copies

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                while True:
                    try:
                        await self._reconcile()
                    except (BusError, DatabaseError) as error:
                        log.debug("Pins wait for Redis or the database: %s", error)
                    await asyncio.sleep(_PERIOD_SECONDS)
        finally:
            self._sql.close()

    async def _reconcile(self) -> None:
        reported = self._tree_mirrors.pins()
        if not (any(reported.values()) or await self._sql.call(copies.any_stored)):
            return
        busy = set(self._busy)  # their due lists go stale if they finish during the query
        due = await self._sql.call(
            self._tracker.reconcile, await Presence.read(self._link), reported
        )
        await self._release(reported)
        for url in due.keys() - busy:
            self._busy.add(url)
            self._tasks.create_task(self._warm(url, due[url]))

    async def _release(self, reported: copies.Reported) -> None:
        """Unpins orphaned holds, except those with a warm-up in flight, which would pin again."""
        in_flight = set(self._in_flight)
        ended = [c for c in await self._sql.call(copies.orphans) if c.pk not in in_flight]
        if holds := {copy.hold for copy in ended} | await self._sql.call(copies.unknown, reported):
            await self._link.publish(COMMANDS, [Unpin(name=hold) for hold in holds])
            await self._sql.call(copies.delete_released, ended)

    async def _warm(self, url: str, batch: list[copies.DueWarmUp]) -> None:
        try:
            for due in batch:
                self._in_flight.add(due.copy)
                if request := await self._sql.call(copies.request_for, due):
                    outcome = await warm_up(
                        self._gateway_url, due.target, request.hold, request.body
                    )
                    await self._sql.call(copies.store_outcome, due, request, outcome)
                self._in_flight.remove(due.copy)
        except DatabaseError as error:
            log.debug("Pins wait for the database: %s", error)
        finally:
            self._in_flight -= {due.copy for due in batch}
            self._busy.remove(url)
