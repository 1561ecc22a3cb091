"""Hand out the device's pages, evicting and demoting to make room."""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from ace_kernels import PAGE_TOKENS
from radix_cache import Copy, Evict, Freed, Insert, Lease, Match, RadixTree, Slots, Tier, Transfer
from radix_cache.pool import NORMAL, concatenate
from workers.engine.cache.pages import NO_PAGES, PageLedger, Pages
from workers.engine.cache.plan import Plan
from workers.engine.cache.tiers.mover import Mover

# With a lower tier, this much of a pool is demoted ahead of need, so that steps seldom wait.
HEADROOM_SHARE, MOST_HEADROOM_PAGES = 1 / 16, 64
DEMOTION_PAGES = 32  # in one transfer: a long prompt can begin while the rest of its room is made
# An eviction takes at least this much, so that a full pool does not need one for every page.
BATCH_SHARE, MOST_BATCH_PAGES = 1 / 32, 16


class Device:
    """The tree, and a ledger for each of its components. Room is never waited for here."""

    def __init__(self, tree: RadixTree, plan: Plan, mover: Mover) -> None:
        self.tree = tree
        self.mover = mover
        self.components = {each.name: each for each in plan.components()}
        self.ledgers = {
            name: PageLedger(each.capacity, PAGE_TOKENS if each.per_element else 1)
            for name, each in self.components.items()
        }
        self._transfers: deque[tuple[Transfer, Future[list[Copy]]]] = deque()

    def slots(self, found: Match | Lease, name: str) -> Slots:
        """The slots that a prefix needs, with -1 for each that lies in a lower tier."""
        runs = self.tree.locate(found, name)
        return concatenate(
            [run.slots if run.tier is Tier.DEVICE else np.full(len(run.slots), -1) for run in runs]
        )

    def take(self, name: str, count: int) -> Pages | None:
        """Pages for the caller to hold, or None if too many are held already."""
        ledger = self.ledgers[name]
        if count > ledger.unheld:
            return None
        while (missing := count - ledger.free) > 0:
            if not self.tree.pool(name).evictable:
                return None  # a lease has locked slots that another request just stored
            wanted = max(missing, self._batch(name))
            self._evict(name, min(wanted, DEMOTION_PAGES) if self.mover.tiers else wanted)
        pages = ledger.take(count)
        headroom = min(int(ledger.size * HEADROOM_SHARE), MOST_HEADROOM_PAGES)
        if self.mover.tiers and ledger.free < headroom / 2:
            self._evict(name, headroom - ledger.free)
        return pages

    def insert(self, request: Insert) -> None:
        """Give the tree those of the slots that it lacks. The caller holds all of their pages."""
        self.settle()
        duplicates = self.tree.insert(request).duplicates
        for name, slots in request.slots.items():
            refused = duplicates[name]
            self.ledgers[name].own(np.setdiff1d(slots, refused, True) if len(refused) else slots)

    def reclaim(self, freed: Freed) -> None:
        for name, ledger in self.ledgers.items():
            if len(slots := freed[name]):
                ledger.disown(slots)

    def fence(self, name: str, slots: Slots) -> None:
        """Keep steps from writing these slots' pages until the mover's latest job is done."""
        ledger = self.ledgers[name]
        ledger.fences[ledger.pages_of(slots)] = self.mover.last_ticket

    def start(self, transfer: Transfer) -> Future[list[Copy]]:
        """Queue a transfer. The slots that it demotes are free at once, behind a fence."""
        job = self.mover.submit(lambda: self.mover.make(transfer.copies))
        self._transfers.append((transfer, job))
        for copy in transfer.copies:
            if copy.target is Tier.DEVICE:
                self.ledgers[copy.component].own(copy.target_slots)
            elif copy.source is Tier.DEVICE:
                self.fence(copy.component, copy.source_slots)
                self.ledgers[copy.component].disown(copy.source_slots, fenced=True)
        return job

    def settle(self, *, wait: bool = False) -> bool:
        """Tell the tree of the transfers that are made, in order. True if none is left."""
        while self._transfers and (wait or self._transfers[0][1].done()):
            transfer, job = self._transfers.popleft()
            freed = self.tree.finish(transfer, time.time(), failed=job.result())
            demoted = [copy for copy in transfer.copies if copy.source is Tier.DEVICE]
            for name, ledger in self.ledgers.items():
                early = concatenate([c.source_slots for c in demoted if c.component == name])
                ledger.disown(np.setdiff1d(freed[name], early))
        return not self._transfers

    def audit(self, holdings: Iterable["Holding"]) -> None:
        self.settle(wait=True)
        held: dict[str, list[Pages]] = {name: [] for name in self.ledgers}
        for holding in holdings:
            held[holding.name].append(holding.pages)
        self.tree.audit({name: ledger.audit(held[name]) for name, ledger in self.ledgers.items()})

    def _batch(self, name: str) -> int:
        """It takes nothing that is retained: only real need may."""
        ledger, normal = self.ledgers[name], self.tree.pool(name).ranked[NORMAL]
        return min(int(ledger.size * BATCH_SHARE), MOST_BATCH_PAGES, normal // ledger.page_slots)

    def _evict(self, name: str, pages: int) -> None:
        self.settle()
        evicted = self.tree.evict(Evict(pages * self.ledgers[name].page_slots, time.time(), name))
        self.reclaim(evicted.freed)
        if evicted.transfer:
            self.start(evicted.transfer)


class Holding:
    """The pages of one pool that a request, a fetch or a pin keeps from being handed out."""

    def __init__(self, device: Device, name: str) -> None:
        self.name = name
        self.ledger = device.ledgers[name]
        self.pages = NO_PAGES
        self._device = device

    def take(self, count: int) -> Pages | None:
        if (pages := self._device.take(self.name, count)) is not None:
            self.pages = np.concatenate([self.pages, pages])
        return pages

    def become(self, pages: Pages) -> None:
        """Hold these distinct pages, and no others."""
        before, self.pages = self.pages, pages
        if len(pages):
            self.ledger.hold(pages)
        if len(before):
            self.ledger.let_go(before)

    def end(self) -> None:
        self.become(NO_PAGES)


def hold_resident(device: Device, found: Match | Lease) -> dict[str, Holding]:
    """Hold what a prefix has on the device, in every pool."""
    holdings = {name: Holding(device, name) for name in device.ledgers}
    for name, holding in holdings.items():
        slots = device.slots(found, name)
        holding.become(holding.ledger.pages_of(slots[slots >= 0]))
    return holdings
