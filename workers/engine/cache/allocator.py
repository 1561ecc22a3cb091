"""Allocate the device's pages, evicting or demoting cached prefixes to make room."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from ace_kernels import PAGE_TOKENS
from radix_cache import (
    FULL,
    WINDOW,
    Copy,
    Evict,
    Freed,
    Insert,
    Lease,
    Match,
    RadixTree,
    Slots,
    Tier,
    Transfer,
)
from radix_cache.pool import NORMAL, concatenate
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.pages import NO_PAGES, PagePool, Pages
from workers.engine.cache.tiers.copy_worker import CopyWorker
from workers.engine.clock import steady_time

# With a lower tier, this much of a pool is demoted ahead of need, so that steps seldom wait.
HEADROOM_SHARE, MAX_HEADROOM_PAGES = 1 / 16, 64
DEMOTION_PAGES = 32  # per transfer, so that a long prompt can start before all its room is free
# An eviction takes at least this much, so that a full pool does not need one for every page.
BATCH_SHARE, MAX_BATCH_PAGES = 1 / 32, 16


class PageAllocator:
    """The tree, and a page pool for each of its components. Allocation never blocks."""

    def __init__(self, tree: RadixTree, config: CacheConfig, copier: CopyWorker) -> None:
        self.tree = tree
        self.copier = copier
        self.components = {each.name: each for each in config.components()}
        self.page_pools = {
            name: PagePool(each.capacity, PAGE_TOKENS if name in (FULL, WINDOW) else 1)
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
        """Returns pages that the caller now references, or None if too many are in use."""
        pool = self.page_pools[name]
        if count > pool.available:
            return None
        while (missing := count - pool.free) > 0:
            if not self.tree.pool(name).evictable:
                return None  # a lease has locked slots that another request just stored
            wanted = max(missing, self._batch(name))
            self._evict(name, min(wanted, DEMOTION_PAGES) if self.copier.tiers else wanted)
        pages = pool.take(count)
        headroom = min(int(pool.size * HEADROOM_SHARE), MAX_HEADROOM_PAGES)
        if self.copier.tiers and pool.free < headroom / 2:
            self._evict(name, headroom - pool.free)
        return pages

    def insert(self, request: Insert) -> None:
        """Gives the tree the slots that it lacks. The caller references all of their pages."""
        self.finish_transfers()
        duplicates = self.tree.insert(request).duplicates
        for name, slots in request.slots.items():
            refused = duplicates[name]
            self.page_pools[name].own(np.setdiff1d(slots, refused, True) if len(refused) else slots)

    def reclaim(self, freed: Freed) -> None:
        for name, pool in self.page_pools.items():
            if len(slots := freed[name]):
                pool.disown(slots)

    def fence(self, name: str, slots: Slots) -> None:
        """Keeps steps from writing these slots' pages until the latest copy job is done."""
        pool = self.page_pools[name]
        pool.fences[pool.pages_of(slots)] = self.copier.last_job_id

    def start(self, transfer: Transfer) -> Future[list[Copy]]:
        """Queue a transfer. The slots that it demotes are free at once, behind a fence."""
        job = self.copier.submit(lambda: self.copier.run_copies(transfer.copies))
        self._transfers.append((transfer, job))
        for copy in transfer.copies:
            if copy.target is Tier.DEVICE:
                self.page_pools[copy.component].own(copy.target_slots)
            elif copy.source is Tier.DEVICE:
                self.fence(copy.component, copy.source_slots)
                self.page_pools[copy.component].disown(copy.source_slots, fenced=True)
        return job

    def finish_transfers(self, *, wait: bool = False) -> bool:
        """Reports finished transfers to the tree, in order. True if none is still running."""
        while self._transfers and (wait or self._transfers[0][1].done()):
            transfer, job = self._transfers.popleft()
            freed = self.tree.finish(transfer, steady_time(), failed=job.result())
            demoted = [copy for copy in transfer.copies if copy.source is Tier.DEVICE]
            for name, pool in self.page_pools.items():
                early = concatenate([c.source_slots for c in demoted if c.component == name])
                pool.disown(np.setdiff1d(freed[name], early))
        return not self._transfers

    def audit(self, all_refs: Iterable["PageRefs"]) -> None:
        self.finish_transfers(wait=True)
        held: dict[str, list[Pages]] = {name: [] for name in self.page_pools}
        for refs in all_refs:
            held[refs.name].append(refs.pages)
        self.tree.audit({name: pool.audit(held[name]) for name, pool in self.page_pools.items()})

    def _batch(self, name: str) -> int:
        """Pages to evict in one batch. A batch never grows into protected or session KV."""
        pool, normal = self.page_pools[name], self.tree.pool(name).ranked[NORMAL]
        return min(int(pool.size * BATCH_SHARE), MAX_BATCH_PAGES, normal // pool.page_slots)

    def _evict(self, name: str, pages: int) -> None:
        self.finish_transfers()
        evicted = self.tree.evict(
            Evict(pages * self.page_pools[name].page_slots, steady_time(), name)
        )
        self.reclaim(evicted.freed)
        if evicted.transfer:
            self.start(evicted.transfer)


class PageRefs:
    """The references that a request, a fetch or a pin has on the pages of one pool."""

    def __init__(self, allocator: PageAllocator, name: str) -> None:
        self.name = name
        self.pool = allocator.page_pools[name]
        self.pages = NO_PAGES
        self._allocator = allocator

    def take(self, count: int) -> Pages | None:
        pages = self._allocator.take(self.name, count)
        if pages is not None:
            self.pages = np.concatenate([self.pages, pages])
        return pages

    def replace(self, pages: Pages) -> None:
        """References these distinct pages, and drops all other references."""
        before, self.pages = self.pages, pages
        if len(pages):
            self.pool.ref(pages)
        if len(before):
            self.pool.unref(before)

    def release(self) -> None:
        self.replace(NO_PAGES)


def ref_resident(allocator: PageAllocator, found: Match | Lease) -> dict[str, PageRefs]:
    """References the pages that a prefix has on the device, in every pool."""
    all_refs = {name: PageRefs(allocator, name) for name in allocator.page_pools}
    for name, refs in all_refs.items():
        slots = allocator.slots(found, name)
        refs.replace(refs.pool.pages_of(slots[slots >= 0]))
    return all_refs
