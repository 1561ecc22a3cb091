"""Bring a prefix onto the device, from a lower tier or another engine, where that beats prefill.

A fetch is independent of the requests that wait for it. It has pages of its own, and leaves the
prefix in the tree, where those requests then match it.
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
from workers.engine.cache.allocator import PageAllocator, PageRefs, ref_resident
from workers.engine.cache.peers.client import PeerClient, PeerError
from workers.engine.cache.tiers.throughput import ThroughputEstimate
from workers.engine.clock import steady_time

MIN_MEASURED_TOKENS = 256

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Reservation:
    """A lock on what the device has of a prefix, and pages for the rest."""

    lease: Lease
    all_refs: dict[str, PageRefs]


class Fetcher:
    def __init__(
        self, allocator: PageAllocator, client: PeerClient, on_done: Callable[[], None]
    ) -> None:
        self.running: dict[asyncio.Task[None], Prefix] = {}
        self.prefill_rate = ThroughputEstimate(MIN_MEASURED_TOKENS, ttl=math.inf)  # in tokens
        self.pull_rate = ThroughputEstimate()  # in bytes
        self._allocator = allocator
        self._tree = allocator.tree
        self._copier = allocator.copier
        self._client = client
        self._on_done = on_done
        self._reservations: set[_Reservation] = set()

    @property
    def all_refs(self) -> list[PageRefs]:
        return [
            refs for reservation in self._reservations for refs in reservation.all_refs.values()
        ]

    def running_fetch(self, prefix: Prefix, have: int) -> asyncio.Task[None] | None:
        """A running fetch that may bring more of this prefix, so that a burst fetches once."""
        head = prefix.packed[: (have + 1) * WIDTH]
        for task, other in self.running.items():
            longer = min(len(prefix), len(other)) > have
            if longer and other.namespace == prefix.namespace and other.packed.startswith(head):
                return task
        return None

    def load(self, prefix: Prefix, have: int) -> asyncio.Task[None] | None:
        """Starts loading what lower tiers hold beyond `have` tokens, if it beats prefill."""
        savings = {
            tier: self._seconds_saved(match.length - have, self._load_seconds(match))
            for tier in self._copier.tiers
            if (match := self._tree.match(prefix, tier)).length > have
        }
        tier = max(savings, key=savings.__getitem__, default=None)
        if tier is None or savings[tier] <= 0:
            return None
        reservation = self._reserve(prefix, tier)
        targets = self._load_targets(reservation)
        if targets is None:
            self._release(reservation)
            return None
        transfer = self._tree.load_back(reservation.lease, targets, steady_time())
        return self._run(prefix.head(reservation.lease.length), self._load(reservation, transfer))

    def pull(self, prefix: Prefix, url: str, *, force: bool) -> asyncio.Task[None]:
        """Starts pulling from another engine, if the prefix fits and beats prefill or `force`."""
        return self._run(prefix, self._pull(prefix, url, force))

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

    def _seconds_saved(self, tokens: int, seconds: float) -> float:
        """The seconds that a fetch saves. Until prefill is measured, a token counts as one."""
        prefill = self.prefill_rate.seconds(tokens)
        return tokens if prefill is None else prefill - seconds

    def _load_seconds(self, match: Match) -> float:
        return sum(
            self._copier.load_rate[run.tier].seconds(len(run.slots) * slot_bytes) or 0.0
            for name, slot_bytes in self._copier.slot_bytes.items()
            for run in self._tree.locate(match, name)
            if run.tier is not Tier.DEVICE
        )

    def _reserve(self, prefix: Prefix, tier: Tier) -> _Reservation:
        lease = self._tree.acquire(prefix, steady_time(), tier, hit=False)
        reservation = _Reservation(lease, ref_resident(self._allocator, lease))
        self._reservations.add(reservation)
        return reservation

    def _release(self, reservation: _Reservation) -> None:
        self._reservations.remove(reservation)
        self._tree.release(reservation.lease, steady_time())
        for refs in reservation.all_refs.values():
            refs.release()

    def _load_targets(self, reservation: _Reservation) -> dict[str, Slots] | None:
        """Allocates a page for each page with missing tokens, and copies in those present."""
        targets = {}
        for name, refs in reservation.all_refs.items():
            pool, slots = refs.pool, self._allocator.slots(reservation.lease, name)
            lacking = np.unique(np.flatnonzero(slots < 0) // pool.page_slots)
            pages = refs.take(len(lacking))
            if pages is None:
                return None
            table = np.full(len(slots), -1, np.int32)
            table[lacking] = pages
            new = pool.slots_at(table, np.arange(len(slots)))
            targets[name] = new[slots < 0]
            both = (slots >= 0) & (new >= 0)
            if both.any():
                source, target = Run(Tier.DEVICE, slots[both]), Run(Tier.DEVICE, new[both])
                self._copier.submit(partial(self._copier.copy, name, source, target))
                self._allocator.fence(name, new[both])
        return targets

    def _load(self, reservation: _Reservation, transfer: Transfer) -> Coroutine[None, None, None]:
        job = self._allocator.start(transfer)  # started now, to keep the tree's order of copies

        async def finish() -> None:
            await asyncio.shield(asyncio.wrap_future(job))
            self._allocator.finish_transfers()
            self._release(reservation)

        return finish()

    async def _pull(self, prefix: Prefix, url: str, force: bool) -> None:
        try:
            prefix = prefix.head(await self._client.probe(url, prefix))
            have = self._tree.match(prefix).length
            if have == len(prefix):
                return
            spans = self._spans(have, len(prefix))
            size = sum(len(span) * self._copier.slot_bytes[name] for name, span in spans.items())
            if (
                force
                or self._seconds_saved(len(prefix) - have, self.pull_rate.seconds(size) or 0) > 0
            ):
                began = time.perf_counter()
                if await self._receive(prefix, url, spans):
                    self.pull_rate.record(size, time.perf_counter() - began)
        except PeerError as error:
            log.info("Could not pull a prefix from %s: %s", url, error)

    def _spans(self, have: int, length: int) -> dict[str, range]:
        """The slots to pull, by component, counted along the prefix. Each begins as a page does."""
        spans = {}
        for name, component in self._allocator.components.items():
            ratio, page_slots = (
                component.elements_per_slot,
                self._allocator.page_pools[name].page_slots,
            )
            start = max(component.start(length), have - have % page_slots)
            spans[name] = range(start // ratio, length // ratio)
        return spans

    async def _receive(self, prefix: Prefix, url: str, spans: dict[str, range]) -> bool:
        reservation, slots = self._reserve(prefix, Tier.DEVICE), {}
        try:
            for name, span in spans.items():
                refs = reservation.all_refs[name]
                pages = refs.take(-(-len(span) // refs.pool.page_slots))
                if pages is None:
                    return False
                slots[name] = refs.pool.slots_at(pages, np.arange(len(span)))
            for name, span in spans.items():
                for piece in self._copier.pieces(name, len(span)):
                    size = self._copier.slot_bytes[name]
                    rows = await self._client.read(url, prefix, name, span[piece], size)
                    write = partial(self._copier.write, name, slots[name][piece], rows)
                    await asyncio.wrap_future(self._copier.submit(write))
            given = {}
            for name, span in spans.items():
                leased = (
                    reservation.lease.length // self._allocator.components[name].elements_per_slot
                )
                given[name] = slots[name][max(leased - span.start, 0) :]
            self._allocator.insert(Insert(prefix, given, steady_time(), lease=reservation.lease))
            return True
        finally:
            self._release(reservation)
