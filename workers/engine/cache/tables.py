"""What one request has in each pool: pages of keys and values, or slots of recurrent state.

The tree keeps a slot per token, but attention reads whole pages. So a request that continues a
prefix in the middle of a page gets a copy of that page. It follows that the page of a path's
deepest token in each logical page holds all of that path's tokens there. When nobody else has a
use for the rest of the page, as between two turns of a conversation, the request writes on in it.
"""

import sys
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ace_kernels import PAGE_TOKENS
from radix_cache import STATE, Slots
from radix_cache.pool import NO_SLOTS
from workers.engine.cache.allocator import PageAllocator, PageRefs
from workers.engine.cache.config import SLIDE_TOKENS
from workers.engine.cache.pages import NO_PAGES, Pages, pages_for


@dataclass(slots=True)
class StepSetup:
    """What must happen on the model's thread before a step."""

    fence: int = 0  # the id of the copy job to wait for
    copies: list[tuple[str, int, int]] = field(default_factory=list)  # pool, page, its copy

    def before_writing(self, refs: PageRefs, pages: Pages) -> None:
        self.fence = max(self.fence, *map(refs.pool.fences.item, pages.tolist()))


class PageTable:
    """Position p lives in `pages[p // PAGE_TOKENS]`. Chunks keep the array: it is never edited."""

    def __init__(self, allocator: PageAllocator, name: str, span: int = sys.maxsize) -> None:
        self.refs = PageRefs(allocator, name)
        self.pages = NO_PAGES
        self._pool = self.refs.pool
        self._start = allocator.components[name].start
        self._span = span  # the most tokens that the table maps at once
        self._first = 0  # the pages before this one have left the window
        self._leased = NO_PAGES
        self._shared_page: int | None = None  # the index of a page to copy before it is written
        self._copy = NO_PAGES  # the page to copy it to
        self._replaced = NO_PAGES  # duplicates that the running step still reads

    @property
    def end(self) -> int:
        return len(self.pages) * PAGE_TOKENS

    @property
    def is_half_free(self) -> bool:
        """Whether the pool can afford windows that no checkpoint asks for."""
        return self._pool.free > self._pool.size // 2

    def room_left(self, reused: Slots, length: int, total: int) -> int:
        """The pages left over if the request resumed at `length` and grew to `total`."""
        reach = min(total, length - len(reused) + self._span)
        needed = pages_for(reach) - pages_for(length) + self._must_copy(reused)
        return self._pool.available_besides(self._pool.pages_of(reused)) - needed

    def open(self, reused: Slots, length: int) -> None:
        self._first = (length - len(reused)) // PAGE_TOKENS
        self.pages = np.concatenate([np.full(self._first, -1, np.int32), _table_of(reused)])
        self._shared_page = len(self.pages) - 1 if self._must_copy(reused) else None
        self._leased = self._pool.pages_of(reused)
        self.refs.replace(self._leased)

    def share(self, other: Self, length: int) -> bool:
        self._first, self.pages = other._first, other.pages[: pages_for(length)]
        self._shared_page = len(self.pages) - 1 if length % PAGE_TOKENS else None
        self._hold()
        return self.grow(length)

    def grow(self, length: int) -> bool:
        if self._shared_page is not None and not len(self._copy):
            page = self.refs.take(1)
            if page is None:
                return False
            self._copy = page
        reach = min(length, self._first * PAGE_TOKENS + self._span)
        if reach > self.end:
            pages = self.refs.take(pages_for(reach) - len(self.pages))
            if pages is None:
                return False
            self.pages = np.concatenate([self.pages, pages])
        return True

    def write(self, start: int, end: int, setup: StepSetup) -> None:
        index = self._shared_page
        if index is not None:
            setup.copies += [(self.refs.name, int(self.pages[index]), int(self._copy[0]))]
            self.pages = np.concatenate([self.pages[:index], self._copy, self.pages[index + 1 :]])
            self._shared_page, self._copy = None, NO_PAGES
        setup.before_writing(self.refs, self.pages[start // PAGE_TOKENS : pages_for(end)])

    def slots_to_store(self, stored: int, length: int) -> Slots:
        """The slots to give the tree, which has the first `stored` of `length` tokens."""
        start = self._first * PAGE_TOKENS if self.is_half_free else self._start(length)
        return self._pool.slots_at(self.pages, np.arange(max(stored, start), length))

    def follow(self, leased: Slots, length: int, *, adopt: bool, in_use: bool) -> None:
        """Follows the lease's new end. `adopt` switches to the tree's pages, freeing duplicates.

        If a running step has this table `in_use`, they are held until `release_replaced`.
        """
        self._leased = self._pool.pages_of(leased)
        if adopt:
            first, whole = (length - len(leased)) // PAGE_TOKENS, length // PAGE_TOKENS
            theirs = _table_of(leased)[: whole - first]
            if in_use:
                ours = self.pages[first:whole]
                self._replaced = np.concatenate(
                    [self._replaced, ours[(ours != theirs) & (ours >= 0)]]
                )
            self.pages = np.concatenate([self.pages[:first], theirs, self.pages[whole:]])
        self._hold()

    def release_replaced(self) -> None:
        if len(self._replaced):
            self._replaced = NO_PAGES
            self._hold()

    def should_slide(self, computed: int) -> bool:
        return self._start(computed) - self._first * PAGE_TOKENS >= SLIDE_TOKENS

    def slide(self, computed: int) -> None:
        """Give up the pages that no later token attends to."""
        self._first = self._start(computed) // PAGE_TOKENS
        self.pages = np.concatenate([np.full(self._first, -1, np.int32), self.pages[self._first :]])
        self._hold()

    def _must_copy(self, slots: Slots) -> bool:
        return len(slots) % PAGE_TOKENS > 0 and not self._pool.is_open_after(int(slots[-1]))

    def _hold(self) -> None:
        held = np.concatenate([self._leased, self.pages[self._first :], self._copy, self._replaced])
        self.refs.replace(np.unique(held))


class StateSlots:
    """One request's recurrent state. A checkpoint is never copied: the request gives the tree its
    slot, reads it once more, and writes to a new one."""

    def __init__(self, allocator: PageAllocator) -> None:
        self.refs = PageRefs(allocator, STATE)
        self._pool = self.refs.pool
        self.position = 0  # the tokens that `_current` has seen
        self._current = self._own = self._leased = NO_PAGES  # each is one slot, or none

    def room_left(self, reused: Slots, length: int, total: int) -> int:
        return self._pool.available_besides(self._pool.pages_of(reused)) - 1

    def open(self, reused: Slots, length: int) -> None:
        self._current = self._leased = self._pool.pages_of(reused)
        self.position = length
        self._hold()

    def share(self, other: Self, length: int) -> bool:
        if other.position != length or not other.freeze():
            return False
        self._current, self.position = other._current, length
        self._hold()
        return self.grow(length)

    def grow(self, length: int) -> bool:
        if not len(self._own) and (slot := self.refs.take(1)) is not None:
            self._own = slot
        return len(self._own) > 0

    def write(self, end: int, setup: StepSetup) -> tuple[int, int]:
        setup.before_writing(self.refs, self._own)
        read = self._current if len(self._current) else self._own
        self._current, self.position = self._own, end
        return int(read[0]), int(self._own[0])

    def freeze(self) -> bool:
        """Makes the current state read-only. False if there is no other slot to write to."""
        if self._current is self._own:
            slot = self.refs.take(1)
            if slot is None:
                return False
            self._own = slot
        return True

    def slots_to_store(self, length: int, *, last: bool) -> Slots:
        """A checkpoint of `length` tokens, if the state stands there and can be spared."""
        if self.position == length and (last or self.freeze()):
            return self._current.astype(np.int64)
        return NO_SLOTS

    def follow(self, leased: Slots) -> None:
        self._leased = self._pool.pages_of(leased)
        self._hold()

    def _hold(self) -> None:
        self.refs.replace(np.unique(np.concatenate([self._leased, self._current, self._own])))


def _table_of(slots: Slots) -> Pages:
    """For each logical page of slots that begin where one does, the page of its deepest token."""
    ends = np.arange(PAGE_TOKENS, len(slots) + PAGE_TOKENS, PAGE_TOKENS)
    return np.asarray(slots[np.minimum(ends, len(slots)) - 1] // PAGE_TOKENS, np.int32)
