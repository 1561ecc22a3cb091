"""The KV of one running request: a lease in the tree, and its pages in each pool."""

import itertools
import sys
from bisect import bisect_right, insort
from contextlib import suppress
from typing import Self

from ace_kernels import PAGE_TOKENS, Chunk
from radix_cache import FULL, STATE, WINDOW, Insert, Lease, Match, Prefix
from workers.engine.cache.allocator import PageAllocator, PageRefs
from workers.engine.cache.checkpoints import checkpoints
from workers.engine.cache.config import CacheConfig, window_span
from workers.engine.cache.group_slots import GroupSlots
from workers.engine.cache.pages import pages_for
from workers.engine.cache.reuse_limits import ReuseLimits, Tokens
from workers.engine.cache.tables import PageTable, StateSlots, StepSetup
from workers.engine.clock import steady_time

_ids = itertools.count()


class KVAllocation:
    """An allocation holds nothing until `attach_prefix`, which may have to wait for a fetch."""

    lease: Lease  # locks the request's tokens that are in the tree

    def __init__(
        self,
        allocator: PageAllocator,
        config: CacheConfig,
        reuse: ReuseLimits,
        prefix: Prefix,
        total: int,
    ) -> None:
        self.reuse = reuse
        self.prefix = prefix  # the part of its `total` tokens that may be reused
        self.total = total
        self.length = 0  # tokens that needed no computing
        self.attached = self.fetching = self.pulled = False
        self.has_upkeep = not config.resumes_anywhere  # whether `advance` has anything to do
        self._allocator = allocator
        self._config = config
        self._checkpoints: list[int] = []  # depths of the checkpoints still to store
        self._id = next(_ids)
        self._reserved = 0  # tokens that every table has room for
        self._writable = 0  # tokens whose pages a step may write with no copy or wait before it
        self._scheduled = 0  # the end of the latest chunk, which may still be running
        self._paged = {FULL: PageTable(allocator, FULL)}
        if config.window:
            span = window_span(config.window, config.step_tokens)
            self._paged[WINDOW] = PageTable(allocator, WINDOW, span)
        self._window = self._paged.get(WINDOW)
        self._state = StateSlots(allocator) if STATE in config.device else None
        self._groups = {name: GroupSlots(allocator, name) for name in config.ratios}
        self._tables: dict[str, PageTable | GroupSlots | StateSlots] = {**self._paged}
        self._tables |= self._groups
        if self._state:
            self._tables[STATE] = self._state

    @property
    def all_refs(self) -> list[PageRefs]:
        return [table.refs for table in self._tables.values()]

    def fits(self, match: Match, spare_pages: int) -> bool:
        return all(
            table.room_left(self._allocator.slots(match, name), match.length, self.total)
            >= spare_pages
            for name, table in self._tables.items()
        )

    def attach_prefix(self, prefix: Prefix) -> None:
        """Locks the part of `prefix` that is on the device, and allocates pages for the rest."""
        tree = self._allocator.tree
        self.lease = tree.acquire(prefix, steady_time())
        self.attached, self.length = True, self.lease.length
        self._scheduled = self.length
        for name, table in self._tables.items():
            table.open(tree.slots(self.lease, name), self.length)
        if not self._config.resumes_anywhere:
            # The next question resumes from this checkpoint, so a long tool loop must not age it.
            settled = prefix.head(min(self.reuse.settled, self.length))
            tree.release(tree.acquire(settled, steady_time(), hit=False), steady_time())
            known, window = tree.known(self.prefix), self._config.window or 0
            own = checkpoints(
                self.reuse, reused=self.length, known=known, total=self.total, window=window
            )
            self._checkpoints = sorted(
                {*own, *(stop for stop in self._checkpoints if stop > self.length)}
            )
        self.grow(self.total)

    def fork_from(self, parent: Self, length: int) -> bool:
        """Shares the parent's first `length` tokens, whether or not the tree has them."""
        self.lease = self._allocator.tree.acquire(self.prefix.head(0), steady_time(), hit=False)
        self.attached, self.length, self._scheduled = True, length, length
        if self._state and parent._state and not self._state.share(parent._state, length):
            return False
        for name, groups in self._groups.items():
            groups.share(parent._groups[name], length)
        return all(table.share(parent._paged[name], length) for name, table in self._paged.items())

    def grow(self, length: int) -> bool:
        """Makes room for `length` tokens, evicting if need be. False if too much is in use."""
        if length > self._reserved:
            if not all(table.grow(length) for table in self._tables.values()):
                return False
            ends = (table.end for kind in (self._paged, self._groups) for table in kind.values())
            self._reserved = min(ends)
        return True

    def branch_at(self, depth: int) -> None:
        """Adds a checkpoint at `depth`, where another request's prompt branches off."""
        wanted = self._scheduled < depth <= self.reuse.limit and not self._config.resumes_anywhere
        if wanted and depth not in self._checkpoints:
            insort(self._checkpoints, depth)

    def stop_at(self, start: int) -> int:
        """The position that a chunk from `start` must not pass."""
        stop = self._window.end if self._window else sys.maxsize
        if self._state and (ahead := self._checkpoints[bisect_right(self._checkpoints, start) :]):
            return min(stop, ahead[0])
        return stop

    def can_follow(self, start: int, end: int) -> bool:
        """Whether a chunk may be planned while the one that ends at `start` is still running.

        Not if a checkpoint is to keep the state at `start`, or the window has to slide first.
        """
        if self._state and (start == self.total or start in self._checkpoints):
            return False
        return not self._window or end <= self._window.end

    def take_back(self, computed: int) -> None:
        """Forgets a chunk that followed another and did not run."""
        if self._state:
            self._state.position = computed

    def chunk(self, tokens: Tokens, start: int, logits: int, setup: StepSetup) -> Chunk:
        end = self._scheduled = start + len(tokens)
        if end > self._writable:
            for table in self._paged.values():
                table.write(start, end, setup)
            self._writable = pages_for(end) * PAGE_TOKENS
        window = self._window.pages if self._window else None
        state = self._state.write(end, setup) if self._state else None
        chunk = Chunk(tokens, start, self._paged[FULL].pages, logits, window, state, self._id)
        if self._groups:
            chunk.groups = {name: g.write(start, end, setup) for name, g in self._groups.items()}
        return chunk

    def advance(self, computed: Tokens) -> None:
        """Stores checkpoints and slides the window. Keeps the pages that the next step reads."""
        for table in self._paged.values():
            table.release_replaced()
        self.has_upkeep = not self._config.resumes_anywhere
        while self._checkpoints and self._checkpoints[0] <= len(computed):
            self.store(computed[: self._checkpoints.pop(0)], adopt=False)
        window = self._window
        if window and window.should_slide(len(computed)):
            if window.is_half_free:
                self.store(computed, adopt=False)
            window.slide(len(computed))

    def store(self, computed: Tokens, *, adopt: bool = True, last: bool = False) -> None:
        """Inserts the computed tokens into the tree, and moves the lease to their end."""
        tree, lease = self._allocator.tree, self.lease
        length = min(len(computed), self.reuse.limit)
        if length <= lease.length:
            return
        slots = {
            name: table.slots_to_store(lease.length, length) for name, table in self._paged.items()
        }
        for name, groups in self._groups.items():
            slots[name] = groups.slots_to_store(lease.length, length)
        if self._state:
            slots[STATE] = self._state.slots_to_store(length, last=last)
        self._allocator.insert(
            Insert(self.reuse.prefix(computed), slots, steady_time(), lease=lease)
        )
        in_use = self._scheduled > len(computed)
        self.has_upkeep |= in_use
        for name, table in self._paged.items():
            table.follow(tree.slots(lease, name), length, adopt=adopt, in_use=in_use)
        for name, groups in self._groups.items():
            groups.follow(tree.slots(lease, name))
        if self._state:
            with suppress(LookupError):  # no slot could be spared for a checkpoint
                self._state.follow(tree.slots(lease, STATE))

    def release(self) -> None:
        if self.attached:
            self._allocator.tree.release(self.lease, steady_time())
        for refs in self.all_refs:
            refs.release()
