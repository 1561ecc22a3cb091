"""Publishes the reports of an engine's cache. The engine never waits for Redis."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from bus.link import BusError, Link
from bus.topics import Stream

T = TypeVar("T")

# Marks steer the next request, so they wait only for the first token to be on its way.
MARKS_DELAY_SECONDS = 0.005
TREE_DELAY_SECONDS = 0.05
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class Publisher(Generic[T]):
    """Publishes one kind of report. A lost report is not kept: the next one is whole instead."""

    def __init__(
        self, link: Link, stream: Stream[T], report: Callable[[bool], T | None], delay: float
    ) -> None:
        self._link = link
        self._stream = stream
        self._report = report
        self._delay = delay
        self._due = asyncio.Event()
        self._whole = False
        self.wake(whole=True)

    def wake(self, *, whole: bool) -> None:
        self._whole |= whole
        self._due.set()

    async def run(self) -> None:
        while await self._due.wait():
            await asyncio.sleep(self._delay)
            self._due.clear()
            whole, self._whole = self._whole, False
            report = self._report(whole)
            if report is None:
                continue
            try:
                await self._link.publish(self._stream, [report])
            except BusError as error:
                log.info("Could not publish on %s: %s", self._stream.key, error)
                self.wake(whole=True)
                await asyncio.sleep(RETRY_SECONDS)
