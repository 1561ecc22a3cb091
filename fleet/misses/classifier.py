"""Reads miss evidence from the bus, classifies each request, and publishes the verdicts."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from bus.grant import COMPARISON_PREFIX, is_internal
from bus.link import BusError, Link
from bus.misses import MissEvidence, Verdict
from bus.topics import MISS_EVIDENCE, VERDICTS
from fleet.misses.history import History

# Classification waits this long, since evictions and restarts arrive on another stream.
HOLD_SECONDS = 0.4
_MAX_BATCHES_HELD = 500
_REQUESTS_PER_YIELD = 50  # the gateway may share this event loop

Entry = tuple[bytes, list[MissEvidence]]

log = logging.getLogger(__name__)


class Classifier:
    """It goes on after the history's last entry. A second verdict on a request is harmless."""

    def __init__(
        self, link: Link, history: History, on_verdict: Callable[[MissEvidence, Verdict], None]
    ) -> None:
        self._link = link
        self._history = history
        self._on_verdict = on_verdict

    async def run(self) -> None:
        arrivals: asyncio.Queue[tuple[float, Entry]] = asyncio.Queue(_MAX_BATCHES_HELD)

        async def listen() -> None:
            async for entry in self._link.follow_entries(MISS_EVIDENCE, self._history.last_entry):
                await arrivals.put((time.monotonic(), entry))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listen())
            while True:
                arrived_at, entry = await arrivals.get()
                await asyncio.sleep(arrived_at + HOLD_SECONDS - time.monotonic())
                await self._classify(*entry)

    async def finish(self) -> None:
        """Classifies what is still in Redis, which may stop with control. Raises BusError."""
        after = self._history.last_entry
        for entry in await self._link.oldest(MISS_EVIDENCE, MISS_EVIDENCE.max_entries, after):
            await self._classify(*entry)

    async def _classify(self, entry_id: bytes, batch: list[MissEvidence]) -> None:
        verdicts = []
        for number, served in enumerate(batch, 1):
            try:
                if verdict := self._verdict(served):
                    verdicts.append(verdict)
                    self._on_verdict(served, verdict)
            except Exception:
                log.exception("Could not explain request %s.", served.request_id)
            if number % _REQUESTS_PER_YIELD == 0:
                await asyncio.sleep(0)
        self._history.last_entry = entry_id
        with suppress(BusError):  # those requests are then recorded as `unknown`
            await self._link.publish(VERDICTS, verdicts)

    def _verdict(self, served: MissEvidence) -> Verdict | None:
        if served.request_id.startswith(COMPARISON_PREFIX):
            self._history.add_comparison(served)
            return None
        verdict = self._history.classify(served, time.time())
        return None if is_internal(served.request_id) else verdict  # a warm-up only adds history
