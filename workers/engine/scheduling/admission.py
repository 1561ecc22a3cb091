"""Choose which waiting requests start: fairly, and small ones past one that does not fit."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from workers.engine.cache.prefix_cache import KVAllocation, PrefixCache
from workers.engine.scheduling.queue import WaitingQueue
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.shared_prefix import awaits_shared_prefix
from workers.engine.scheduling.shares import Shares

# Requests that passed a larger one get this many steps to finish, once only they are in its way.
GRACE_STEPS = 128


@dataclass(slots=True)
class _Reservation:
    """The first request that found no room. Once another has passed it, it is tried first."""

    sequence: Sequence
    blockers: set[Sequence]  # what was running then; every other running request has passed it
    admissions: int  # the queue's count then
    due_since: int | None = None  # the step since which only those that passed it are in its way


class Admission:
    """Decides who starts and who is preempted for it. The scheduler's callbacks carry that out."""

    def __init__(
        self,
        cache: PrefixCache,
        waiting: WaitingQueue,
        running: dict[Sequence, KVAllocation],
        max_running: int,
        *,
        try_admit: Callable[[Sequence], bool],
        preempt: Callable[[Sequence], None],
    ) -> None:
        """`try_admit` returns False if the sequence has to go on waiting for room."""
        self._cache = cache
        self._waiting = waiting
        self._running = running
        self._max_running = max_running
        self._try_admit = try_admit
        self._preempt = preempt
        self._reservation: _Reservation | None = None

    @property
    def has_place(self) -> bool:
        return len(self._running) < self._max_running

    def may_admit(self) -> bool:
        """Whether a waiting request could get a place, free or another's."""
        if not self._waiting or self.has_place:
            return bool(self._waiting)
        return any(map(Shares(self._running).victim_for, self._waiting.flows))

    def run(self) -> None:
        if self._reservation and self._reservation.sequence not in self._waiting:
            self._reservation = None
        if not self.may_admit():
            return
        cached = cache(lambda each: self._cache.reusable(each.tokens, each.reuse))
        shares = Shares(self._running)
        order = self._waiting.ranked(shares, cached)
        if self._reservation and self._reservation.admissions < self._waiting.admissions:
            order = list(dict.fromkeys([self._reservation.sequence, *order]))

        # A request passes one that found no room only if it has at most half as much to compute.
        # One that may preempt is held to that only by others that may.
        passing_limit = preempting_limit = sys.maxsize
        for sequence in order:
            may_preempt = self._may_preempt(sequence, shares)
            if not (may_preempt or (self.has_place and not self._holds_back(sequence))):
                continue
            limit = preempting_limit if may_preempt else passing_limit
            if sequence.length > limit and sequence.length - cached(sequence) > limit:
                continue
            if awaits_shared_prefix(sequence, self._running, self._cache):
                continue
            if not self._start(sequence, may_preempt):
                passing_limit = min(passing_limit, sequence.length) // 2
                if may_preempt:
                    preempting_limit = min(preempting_limit, sequence.length) // 2
            shares = Shares(self._running)

    def _may_preempt(self, sequence: Sequence, shares: Shares) -> bool:
        """A flow with fewer places may take another's, up to half of the pool."""
        is_modest = shares.tokens(sequence.flow) + sequence.length <= self._cache.capacity // 2
        return is_modest and shares.victim_for(sequence.flow) is not None

    def _holds_back(self, sequence: Sequence) -> bool:
        """Whether free room is being collected for another request."""
        reservation = self._reservation
        if reservation is None or reservation.sequence is sequence:
            return False
        return reservation.due_since is not None

    def _start(self, sequence: Sequence, may_preempt: bool) -> bool:
        started = self.has_place and self._try_admit(sequence)
        if may_preempt and not started:
            started = self._preempt_for(sequence, Shares(self._running).take_victims(sequence.flow))
        if not started and self.has_place and self._reservation is None:
            self._reservation = _Reservation(sequence, set(self._running), self._waiting.admissions)
        if self._reservation and self._reservation.sequence is sequence:
            started = started or self._claim(self._reservation)
            if started:
                self._reservation = None
        return started

    def _claim(self, reservation: _Reservation) -> bool:
        """Preempts the requests that passed this one, once they have had their time."""
        sequence = reservation.sequence
        blockers = Shares(each for each in self._running if each in reservation.blockers)
        passers = [
            each
            for each in reversed(self._running)
            if each not in reservation.blockers
            and not blockers.holds_more(sequence.flow, each.flow)
        ]
        if reservation.due_since is None:
            if passers and self._fits_without(sequence, passers):
                reservation.due_since = self._waiting.steps
            return False
        if self._waiting.steps - reservation.due_since < GRACE_STEPS:
            return False
        started = self._preempt_for(sequence, passers)
        reservation.due_since = None
        return started

    def _fits_without(self, sequence: Sequence, leaving: list[Sequence]) -> bool:
        staying = [kv for each, kv in self._running.items() if each not in leaving]
        return self._cache.fits_beside(sequence.tokens, sequence.reuse, staying)

    def _preempt_for(self, sequence: Sequence, victims: list[Sequence]) -> bool:
        """Preempts victims one by one until the sequence starts, unless all are too few."""
        # A fetch holds pages that it will soon give up.
        if self._cache.is_fetching or not self._fits_without(sequence, victims):
            return False
        for victim in victims:
            self._preempt(victim)
            if self._try_admit(sequence):
                return True
        return False
