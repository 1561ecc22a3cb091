"""All that one running request holds: a lease in the tree, and its place in each pool."""

import sys
import time
from bisect import bisect_right, insort
from contextlib import suppress
from typing import Self

from ace_kernels import Chunk
from radix_cache import FULL, STATE, WINDOW, Insert, Lease, Match, Prefix
from workers.engine.cache.checkpoints import checkpoints
from workers.engine.cache.device import Device, Holding
from workers.engine.cache.plan import Plan, window_span
from workers.engine.cache.scope import Scope, Tokens
from workers.engine.cache.tables import PageTable, Preparation, StateSlots


class Claim:
    """It holds nothing until `seat`, which may have to wait for a fetch."""

    lease: Lease  # on those of its tokens that are in the tree

    def __init__(
        self, device: Device, plan: Plan, scope: Scope, prefix: Prefix, total: int
    ) -> None:
        self.scope = scope
        self.prefix = prefix  # the part of its `total` tokens that may be reused
        self.total = total
        self.length = 0  # tokens that needed no computing
        self.seated = self.fetching = self.pulled = False
        self._device = device
        self._plan = plan
        self._stops: list[int] = []  # the checkpoints ahead
        self._computed = 0
        self._paged = {FULL: PageTable(device, FULL)}
        if plan.window:
            span = window_span(plan.window, plan.step_tokens)
            self._paged[WINDOW] = PageTable(device, WINDOW, span)
        self._state = StateSlots(device) if STATE in plan.device else None
        self._tables: dict[str, PageTable | StateSlots] = {**self._paged}
        if self._state:
            self._tables[STATE] = self._state

    @property
    def holdings(self) -> list[Holding]:
        return [table.holding for table in self._tables.values()]

    def fits(self, match: Match, spare_pages: int) -> bool:
        return all(
            table.room_left(self._device.slots(match, name), match.length, self.total)
            >= spare_pages
            for name, table in self._tables.items()
        )

    def seat(self, prefix: Prefix) -> None:
        """Lock what the device has of `prefix`, and take room for the rest."""
        tree = self._device.tree
        self.lease = tree.acquire(prefix, time.time())
        self.seated, self.length = True, self.lease.length
        self._computed = self.length
        for name, table in self._tables.items():
            table.open(tree.slots(self.lease, name), self.length)
        if not self._plan.resumes_anywhere:
            known, window = tree.known(self.prefix), self._plan.window or 0
            own = checkpoints(
                self.scope, reused=self.length, known=known, total=self.total, window=window
            )
            self._stops = sorted({*own, *(stop for stop in self._stops if stop > self.length)})
        self.grow(self.total)

    def seat_beside(self, leader: Self, length: int) -> bool:
        """Go on from the leader's first `length` tokens, whether or not the tree has them."""
        self.lease = self._device.tree.acquire(self.prefix.head(0), time.time(), hit=False)
        self.seated, self.length, self._computed = True, length, length
        if self._state and leader._state and not self._state.share(leader._state, length):
            return False
        return all(table.share(leader._paged[name], length) for name, table in self._paged.items())

    def grow(self, length: int) -> bool:
        return all(table.grow(length) for table in self._tables.values())

    def branch_at(self, depth: int) -> None:
        wanted = self._computed < depth <= self.scope.limit and not self._plan.resumes_anywhere
        if wanted and depth not in self._stops:
            insort(self._stops, depth)

    def stop_at(self, start: int) -> int:
        stop = self._paged[WINDOW].end if WINDOW in self._paged else sys.maxsize
        if self._state and (ahead := self._stops[bisect_right(self._stops, start) :]):
            return min(stop, ahead[0])
        return stop

    def chunk(self, tokens: Tokens, start: int, logits: int, preparation: Preparation) -> Chunk:
        end = start + len(tokens)
        pages = {name: table.write(start, end, preparation) for name, table in self._paged.items()}
        state = self._state.write(end, preparation) if self._state else None
        return Chunk(tokens, start, pages[FULL], logits, pages.get(WINDOW), state)

    def advance(self, computed: Tokens) -> None:
        """The next step may be running already, so no page that it reads is given up here."""
        self._computed = len(computed)
        while self._stops and self._stops[0] <= len(computed):
            self.store(computed[: self._stops.pop(0)], adopt=False)
        if (window := self._paged.get(WINDOW)) and window.lags(len(computed)):
            if window.is_roomy:
                self.store(computed, adopt=False)
            window.slide(len(computed))

    def store(self, computed: Tokens, *, adopt: bool = True, last: bool = False) -> None:
        """Offer the computed tokens to later requests, and move the lease to their end."""
        tree, lease = self._device.tree, self.lease
        if (length := min(len(computed), self.scope.limit)) <= lease.length:
            return
        slots = {name: table.give(lease.length, length) for name, table in self._paged.items()}
        if self._state:
            slots[STATE] = self._state.give(length, last=last)
        self._device.insert(Insert(self.scope.prefix(computed), slots, time.time(), lease=lease))
        for name, table in self._paged.items():
            table.follow(tree.slots(lease, name), length, adopt=adopt)
        if self._state:
            with suppress(LookupError):  # no slot could be spared for a checkpoint
                self._state.follow(tree.slots(lease, STATE))

    def vacate(self) -> None:
        if self.seated:
            self._device.tree.release(self.lease, time.time())
        for holding in self.holdings:
            holding.end()
