"""Account for one device pool's pages. The tree owns single slots; all others hold whole pages."""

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


class PageLedger:
    """A page is free when the tree owns none of its slots and nobody holds it.

    A page may be free while a copy to another tier still reads it. Its `fence` is then the ticket
    of that copy, which a step that writes the page must wait for.
    """

    def __init__(self, slots: int, page_slots: int) -> None:
        self.size = self.unheld = slots // page_slots  # unheld: free, or free after evicting
        self.page_slots = page_slots
        self.fences = np.zeros(self.size, np.int64)
        self._owned = np.zeros((self.size, page_slots), np.bool_)
        self._holders = np.zeros(self.size, np.int32)
        # A stack: the pages used last are used again, and the rest of the pool stays untouched.
        self._free = deque(reversed(range(self.size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_of(self, slots: Slots) -> Pages:
        """The distinct pages that these slots lie in."""
        pages = (slots // self.page_slots).astype(np.int32)
        return np.union1d(
            pages[:1], pages[1:][pages[1:] != pages[:-1]]
        )  # runs dropped: less to sort

    def slots_at(self, table: Pages, positions: Slots) -> Slots:
        index, offset = np.divmod(positions, self.page_slots)
        slots: Slots = table[index] * self.page_slots + offset
        return slots

    def unheld_besides(self, pages: Pages) -> int:
        return self.unheld - int(np.count_nonzero(self._holders[pages] == 0))

    def is_open_after(self, slot: int) -> bool:
        """Whether the rest of this slot's page is nobody's, so that a request may write on."""
        page, offset = divmod(slot, self.page_slots)
        return not (self._holders[page] or self._owned[page, offset + 1 :].any())

    def take(self, count: int) -> Pages:
        """Free pages, now held by the caller."""
        pages = np.array([self._free.pop() for _ in range(count)], np.int32)
        self.hold(pages)
        return pages

    def hold(self, pages: Pages) -> None:
        self.unheld = self.unheld_besides(pages)
        self._holders[pages] += 1

    def let_go(self, pages: Pages) -> None:
        self._holders[pages] -= 1
        self.unheld += int(np.count_nonzero(self._holders[pages] == 0))
        self._free.extend(self._vacant(pages))

    def own(self, slots: Slots) -> None:
        self._owned.reshape(-1)[slots] = True

    def disown(self, slots: Slots, *, fenced: bool = False) -> None:
        """Fenced pages are handed out last, by when their copy is likely made."""
        self._owned.reshape(-1)[slots] = False
        (self._free.extendleft if fenced else self._free.extend)(self._vacant(self.pages_of(slots)))

    def audit(self, held: Iterable[Pages]) -> Slots:
        """Checks the books against all that is held. Returns the slots that the tree lacks."""
        holders = np.bincount(np.concatenate([NO_PAGES, *held]), minlength=self.size)
        if not np.array_equal(holders, self._holders) or self.unheld != np.sum(holders == 0):
            raise AuditError("The pages' holder counts differ from what is held.")
        if sorted(self._free) != self._vacant(np.arange(self.size, dtype=np.int32)):
            raise AuditError("The free pages are not exactly those that nobody owns or holds.")
        return np.flatnonzero(~self._owned)

    def _vacant(self, pages: Pages) -> list[int]:
        unheld = pages[self._holders[pages] == 0]
        vacant: list[int] = unheld[~self._owned[unheld].any(axis=1)].tolist()
        return vacant
