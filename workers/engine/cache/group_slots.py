"""What one request has in a compressed pool: a slot for each whole group of its tokens."""

from typing import Self

import numpy as np

from radix_cache import Slots
from workers.engine.cache.allocator import PageAllocator, PageRefs
from workers.engine.cache.pages import NO_PAGES, Pages
from workers.engine.cache.tables import StepSetup


class GroupSlots:
    """A slot is written whole, when its group ends, so a shared one never needs a copy."""

    def __init__(self, allocator: PageAllocator, name: str) -> None:
        self.refs = PageRefs(allocator, name)
        self._ratio = allocator.components[name].elements_per_slot
        self._slots = NO_PAGES  # by group; chunks keep the array, so it is never edited

    @property
    def end(self) -> int:
        """The most tokens that need no further slot."""
        return (len(self._slots) + 1) * self._ratio - 1

    def room_left(self, reused: Slots, length: int, total: int) -> int:
        pool = self.refs.pool
        return pool.available_besides(pool.pages_of(reused)) - (total // self._ratio - len(reused))

    def open(self, reused: Slots, length: int) -> None:
        self._slots = reused.astype(np.int32)
        self.follow(reused)

    def share(self, other: Self, length: int) -> None:
        self.open(other._slots[: length // self._ratio], length)

    def grow(self, length: int) -> bool:
        if (missing := length // self._ratio - len(self._slots)) > 0:
            slots = self.refs.take(missing)
            if slots is None:
                return False
            self._slots = np.concatenate([self._slots, slots])
        return True

    def write(self, start: int, end: int, setup: StepSetup) -> Pages:
        if len(written := self._slots[start // self._ratio : end // self._ratio]):
            setup.before_writing(self.refs, written)
        return self._slots

    def slots_to_store(self, stored: int, length: int) -> Slots:
        return self._slots[stored // self._ratio : length // self._ratio].astype(np.int64)

    def follow(self, leased: Slots) -> None:
        """Holds the lease's slots too, where the tree kept another request's."""
        self.refs.replace(np.union1d(leased, self._slots).astype(np.int32))
