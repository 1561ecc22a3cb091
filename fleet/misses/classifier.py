"""Reads miss evidence from the bus, classifies each request, and publishes the verdicts."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from bus.grant import is_internal
from bus.link import BusError, Link
from bus.misses import MissEvidence, Verdict
from bus.topics import MISS_EVIDENCE, VERDICTS
from fleet.misses.history import History

# Classification waits this long, since evictions and restarts arrive on another stream.
HOLD_SECONDS = 0.4
_MAX_BATCHES_HELD = 500
_REQUESTS_PER_YIELD = 50  # the gateway may share this event loop

log = logging.getLogger(__name__)


async def classify_forever(
    link: Link, history: History, on_verdict: Callable[[MissEvidence, Verdict], None]
) -> None:
    """Replays the stream first, to rebuild the history. Duplicate verdicts are harmless."""
    arrivals: asyncio.Queue[tuple[float, list[MissEvidence]]] = asyncio.Queue(_MAX_BATCHES_HELD)

    async def listen() -> None:
        async for batch in link.follow(MISS_EVIDENCE, replay=True):
            await arrivals.put((time.monotonic(), batch))

    async def classify(batch: list[MissEvidence]) -> None:
        verdicts = []
        for number, served in enumerate(batch, 1):
            try:
                verdict = history.classify(served, time.time())
                if not is_internal(served.request_id):
                    verdicts.append(verdict)
                    on_verdict(served, verdict)
            except Exception:
                log.exception("Could not explain request %s.", served.request_id)
            if number % _REQUESTS_PER_YIELD == 0:
                await asyncio.sleep(0)
        with suppress(BusError):  # those requests are then recorded as `unknown`
            await link.publish(VERDICTS, verdicts)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(listen())
        while True:
            arrived_at, batch = await arrivals.get()
            await asyncio.sleep(arrived_at + HOLD_SECONDS - time.monotonic())
            await classify(batch)
