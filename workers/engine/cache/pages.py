"""Account for the pool's pages. The tree owns single slots; running requests hold whole pages."""

import numpy as np
from numpy.typing import NDArray

from kernels import PAGE_TOKENS
from radix_cache import AuditError, Slots

Pages = NDArray[np.int32]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_of(slots: Slots) -> Pages:
    """The distinct pages that these slots lie in."""
    pages = (slots // PAGE_TOKENS).astype(np.int32)
    return np.unique(pages[np.diff(pages, prepend=-1) != 0])  # runs are dropped to sort less


class PageLedger:
    """A page is free when the tree owns none of its slots and no request holds it."""

    def __init__(self, pages: int) -> None:
        self._owned = np.zeros((pages, PAGE_TOKENS), np.bool_)
        self._holders = np.zeros(pages, np.int32)
        # A stack: the pages used last are used again, and the rest of the pool stays untouched.
        self._free = list(reversed(range(pages)))

    @property
    def free(self) -> int:
        return len(self._free)

    def unheld(self, besides: Pages) -> int:
        """How many pages are free, or would be after evicting everything that is not locked."""
        unheld = self._holders == 0
        unheld[besides] = False
        return int(np.count_nonzero(unheld))

    def is_open_after(self, slot: int) -> bool:
        """Whether the rest of this slot's page is nobody's, so that a request may write on."""
        page, offset = divmod(slot, PAGE_TOKENS)
        return not (self._holders[page] or self._owned[page, offset + 1 :].any())

    def take(self, count: int) -> Pages:
        """Free pages, now held by the caller."""
        pages = np.array([self._free.pop() for _ in range(count)], np.int32)
        self.hold(pages)
        return pages

    def hold(self, pages: Pages) -> None:
        self._holders[pages] += 1

    def let_go(self, pages: Pages) -> None:
        self._holders[pages] -= 1
        self._collect(pages)

    def own(self, slots: Slots) -> None:
        self._owned.reshape(-1)[slots] = True

    def disown(self, slots: Slots) -> None:
        self._owned.reshape(-1)[slots] = False
        self._collect(pages_of(slots))

    def audit(self, held: list[Pages]) -> Slots:
        """Checks the books against every request's pages. Returns the slots the tree lacks."""
        holders = np.bincount(np.concatenate([[], *held]).astype(int), minlength=len(self._holders))
        if not np.array_equal(holders, self._holders):
            raise AuditError("The pages' holder counts differ from what requests hold.")
        if sorted(self._free) != np.flatnonzero(~self._owned.any(1) & (holders == 0)).tolist():
            raise AuditError("The free pages are not exactly those that nobody owns or holds.")
        return np.flatnonzero(~self._owned)

    def _collect(self, pages: Pages) -> None:
        unheld = pages[self._holders[pages] == 0]
        self._free += unheld[~self._owned[unheld].any(axis=1)].tolist()
