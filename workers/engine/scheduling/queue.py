"""The requests that wait for admission, and the order in which they are admitted."""

from collections.abc import Callable, Iterator
from itertools import islice

from workers.engine.errors import RequestError
from workers.engine.scheduling.sequence import Sequence

AGEING_TOKENS = 16  # each step of waiting counts as this much cached prefix
MAX_RANKED = 64  # only this many of the oldest are ranked, since each costs a prefix match


class WaitingQueue:
    def __init__(self, limit: int) -> None:
        self.steps = 0  # the clock for ageing, in scheduler steps
        self._limit = limit
        self._arrivals: dict[Sequence, int] = {}  # oldest first
        self._resuming: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._resuming) + len(self._arrivals)

    def __iter__(self) -> Iterator[Sequence]:
        return iter([*self._resuming, *self._arrivals])

    def add(self, sequence: Sequence) -> None:
        if len(self) >= self._limit:
            message = f"{len(self)} requests are waiting for this engine; try again soon."
            raise RequestError(message, status=429, code="queue_full")
        self._arrivals[sequence] = self.steps

    def requeue(self, sequence: Sequence) -> None:
        """Requeues a preempted sequence. It goes first, and is never refused."""
        self._resuming.insert(0, sequence)

    def discard(self, sequence: Sequence) -> None:
        if self._arrivals.pop(sequence, None) is None and sequence in self._resuming:
            self._resuming.remove(sequence)

    def ranked(self, cached: Callable[[Sequence], int]) -> list[Sequence]:
        """The admission order: longest cached prefix first, with ageing against starvation."""
        fresh = list(islice(self._arrivals, MAX_RANKED))
        if len(fresh) > 1:
            fresh.sort(key=lambda each: AGEING_TOKENS * self._arrivals[each] - cached(each))
        return self._resuming + fresh
