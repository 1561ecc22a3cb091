"""Track one device pool's pages. The tree owns single slots; requests reference whole pages."""

from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ace_kernels import PAGE_TOKENS
from radix_cache import AuditError, Slots

Pages = NDArray[np.int32]

NO_PAGES: Pages = np.empty(0, np.int32)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is free when the tree owns none of its slots and its reference count is zero.

    A page may be free while a copy to another tier still reads it. Its fence is then the job id
    of that copy, which a step that writes the page must wait for.
    """

    def __init__(self, slots: int, page_slots: int) -> None:
        self.size = self.available = slots // page_slots  # free, or evictable
        self.page_slots = page_slots
        self.touched = 0  # no page from this one on has been used yet
        self.fences = np.zeros(self.size, np.int64)
        self._owned = np.zeros((self.size, page_slots), np.bool_)
        self._ref_counts = np.zeros(self.size, np.int32)
        # The free list is a stack, so that recent pages are reused and the rest stay untouched.
        self._free = deque(reversed(range(self.size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_of(self, slots: Slots) -> Pages:
        """The distinct pages that these slots lie in."""
        pages = (slots // self.page_slots).astype(np.int32)
        changes = pages[1:][pages[1:] != pages[:-1]]  # without repeats, there is less to sort
        return np.union1d(pages[:1], changes)

    def slots_at(self, table: Pages, positions: Slots) -> Slots:
        index, offset = np.divmod(positions, self.page_slots)
        slots: Slots = table[index] * self.page_slots + offset
        return slots

    def available_besides(self, pages: Pages) -> int:
        return self.available - int(np.count_nonzero(self._ref_counts[pages] == 0))

    def is_open_after(self, slot: int) -> bool:
        """Whether the rest of this slot's page is unused, so that a request may append to it."""
        page, offset = divmod(slot, self.page_slots)
        return not (self._ref_counts[page] or self._owned[page, offset + 1 :].any())

    def take(self, count: int) -> Pages:
        """Takes pages off the free list, with one reference each for the caller."""
        pages = np.array([self._free.pop() for _ in range(count)], np.int32)
        self.touched = max(self.touched, int(pages.max(initial=-1)) + 1)
        self.ref(pages)
        return pages

    def ref(self, pages: Pages) -> None:
        self.available = self.available_besides(pages)
        self._ref_counts[pages] += 1

    def unref(self, pages: Pages) -> None:
        self._ref_counts[pages] -= 1
        self.available += int(np.count_nonzero(self._ref_counts[pages] == 0))
        self._free.extend(self._unused(pages))

    def own(self, slots: Slots) -> None:
        self._owned.reshape(-1)[slots] = True

    def disown(self, slots: Slots, *, fenced: bool = False) -> None:
        """Fenced pages are handed out last, by when their copy is likely made."""
        self._owned.reshape(-1)[slots] = False
        (self._free.extendleft if fenced else self._free.extend)(self._unused(self.pages_of(slots)))

    def audit(self, held: Iterable[Pages]) -> Slots:
        """Checks the reference counts against `held`. Returns the slots that the tree lacks."""
        ref_counts = np.bincount(np.concatenate([NO_PAGES, *held]), minlength=self.size)
        if not np.array_equal(ref_counts, self._ref_counts) or self.available != np.sum(
            ref_counts == 0
        ):
            raise AuditError("The pages' holder counts differ from what is held.")
        if sorted(self._free) != self._unused(np.arange(self.size, dtype=np.int32)):
            raise AuditError("The free pages are not exactly those that nobody owns or holds.")
        return np.flatnonzero(~self._owned)

    def _unused(self, pages: Pages) -> list[int]:
        available = pages[self._ref_counts[pages] == 0]
        unused: list[int] = available[~self._owned[available].any(axis=1)].tolist()
        return unused
