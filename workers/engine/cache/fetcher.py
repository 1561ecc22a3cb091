"""Bring a prefix onto the device, from a lower tier or another engine, where that beats prefill.

A fetch stands apart from the requests that wait for it. It holds pages of its own, and leaves the
prefix in the tree, to be claimed like any other.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial

import numpy as np

from radix_cache import Insert, Lease, Match, Prefix, Run, Slots, Tier, Transfer
from radix_cache.keys import WIDTH
from workers.engine.cache.device import Device, Holding, hold_resident
from workers.engine.cache.peers.client import PeerClient, PeerError
from workers.engine.cache.tiers.pace import Pace

PREFILL_EVIDENCE_TOKENS = 256

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Landing:
    """A lock on what the device has of a prefix, and pages for the rest."""

    lease: Lease
    holdings: dict[str, Holding]


class Fetcher:
    def __init__(self, device: Device, client: PeerClient, on_done: Callable[[], None]) -> None:
        self.running: dict[asyncio.Task[None], Prefix] = {}
        self.prefill_pace = Pace(PREFILL_EVIDENCE_TOKENS, memory=math.inf)  # in tokens
        self.pull_pace = Pace()  # in bytes
        self._device = device
        self._tree = device.tree
        self._mover = device.mover
        self._client = client
        self._on_done = on_done
        self._landings: set[_Landing] = set()

    @property
    def holdings(self) -> list[Holding]:
        return [holding for landing in self._landings for holding in landing.holdings.values()]

    def under_way(self, prefix: Prefix, have: int) -> asyncio.Task[None] | None:
        """A fetch that may bring more of this prefix, so that a burst fetches it once."""
        head = prefix.packed[: (have + 1) * WIDTH]
        for task, other in self.running.items():
            longer = min(len(prefix), len(other)) > have
            if longer and other.namespace == prefix.namespace and other.packed.startswith(head):
                return task
        return None

    def load(self, prefix: Prefix, have: int) -> asyncio.Task[None] | None:
        """Begin to load back what the lower tiers add to `have` tokens, if that pays and fits."""
        savings = {
            tier: self._saving(match.length - have, self._load_seconds(match))
            for tier in self._mover.tiers
            if (match := self._tree.match(prefix, tier)).length > have
        }
        tier = max(savings, key=savings.__getitem__, default=None)
        if tier is None or savings[tier] <= 0:
            return None
        landing = self._land(prefix, tier)
        if (targets := self._load_targets(landing)) is None:
            self._leave(landing)
            return None
        transfer = self._tree.load_back(landing.lease, targets, time.time())
        return self._run(prefix.head(landing.lease.length), self._load(landing, transfer))

    def pull(self, prefix: Prefix, url: str, *, insist: bool) -> asyncio.Task[None]:
        """Begin to pull what another engine adds, if that fits and, unless one insists, pays."""
        return self._run(prefix, self._pull(prefix, url, insist))

    async def close(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)

    def _run(self, prefix: Prefix, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            del self.running[task]
            self._on_done()

        task = asyncio.create_task(work)
        task.add_done_callback(done)
        self.running[task] = prefix
        return task

    def _saving(self, tokens: int, seconds: float) -> float:
        """The seconds that a fetch saves. Until prefill is measured, a token counts as one."""
        prefill = self.prefill_pace.seconds(tokens)
        return tokens if prefill is None else prefill - seconds

    def _load_seconds(self, match: Match) -> float:
        return sum(
            self._mover.load_pace[run.tier].seconds(len(run.slots) * slot_bytes) or 0.0
            for name, slot_bytes in self._mover.slot_bytes.items()
            for run in self._tree.locate(match, name)
            if run.tier is not Tier.DEVICE
        )

    def _land(self, prefix: Prefix, tier: Tier) -> _Landing:
        lease = self._tree.acquire(prefix, time.time(), tier, hit=False)
        landing = _Landing(lease, hold_resident(self._device, lease))
        self._landings.add(landing)
        return landing

    def _leave(self, landing: _Landing) -> None:
        self._landings.remove(landing)
        self._tree.release(landing.lease, time.time())
        for holding in landing.holdings.values():
            holding.end()

    def _load_targets(self, landing: _Landing) -> dict[str, Slots] | None:
        """A new page for each logical page that lacks a token, given the tokens that it has."""
        targets = {}
        for name, holding in landing.holdings.items():
            ledger, slots = holding.ledger, self._device.slots(landing.lease, name)
            lacking = np.unique(np.flatnonzero(slots < 0) // ledger.page_slots)
            if (pages := holding.take(len(lacking))) is None:
                return None
            table = np.full(len(slots), -1, np.int32)
            table[lacking] = pages
            new = ledger.slots_at(table, np.arange(len(slots)))
            targets[name] = new[slots < 0]
            if (both := (slots >= 0) & (new >= 0)).any():
                source, target = Run(Tier.DEVICE, slots[both]), Run(Tier.DEVICE, new[both])
                self._mover.submit(partial(self._mover.copy, name, source, target))
                self._device.fence(name, new[both])
        return targets

    def _load(self, landing: _Landing, transfer: Transfer) -> Coroutine[None, None, None]:
        job = self._device.start(transfer)  # at once, to keep the order that the tree gave

        async def finish() -> None:
            await asyncio.shield(asyncio.wrap_future(job))
            self._device.settle()
            self._leave(landing)

        return finish()

    async def _pull(self, prefix: Prefix, url: str, insist: bool) -> None:
        try:
            prefix = prefix.head(await self._client.probe(url, prefix))
            if (have := self._tree.match(prefix).length) == len(prefix):
                return
            spans = self._spans(have, len(prefix))
            size = sum(len(span) * self._mover.slot_bytes[name] for name, span in spans.items())
            if insist or self._saving(len(prefix) - have, self.pull_pace.seconds(size) or 0) > 0:
                began = time.perf_counter()
                if await self._receive(prefix, url, spans):
                    self.pull_pace.record(size, time.perf_counter() - began)
        except PeerError as error:
            log.info("Could not pull a prefix from %s: %s", url, error)

    def _spans(self, have: int, length: int) -> dict[str, range]:
        """The positions to pull, by component. Each begins where a page does."""
        spans = {}
        for name, ledger in self._device.ledgers.items():
            start = max(
                self._device.components[name].start(length), have - have % ledger.page_slots
            )
            spans[name] = range(start, length)
        return spans

    async def _receive(self, prefix: Prefix, url: str, spans: dict[str, range]) -> bool:
        landing, slots = self._land(prefix, Tier.DEVICE), {}
        try:
            for name, span in spans.items():
                holding = landing.holdings[name]
                if (pages := holding.take(-(-len(span) // holding.ledger.page_slots))) is None:
                    return False
                slots[name] = holding.ledger.slots_at(pages, np.arange(len(span)))
            for name, span in spans.items():
                for piece in self._mover.pieces(name, len(span)):
                    size = self._mover.slot_bytes[name]
                    rows = await self._client.read(url, prefix, name, span[piece], size)
                    write = partial(self._mover.write, name, slots[name][piece], rows)
                    await asyncio.wrap_future(self._mover.submit(write))
            missing = len(prefix) - landing.lease.length
            given = {name: each[-missing:] for name, each in slots.items()}
            self._device.insert(Insert(prefix, given, time.time(), lease=landing.lease))
            return True
        finally:
            self._leave(landing)
