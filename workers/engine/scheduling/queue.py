"""The requests that wait for admission, and the order in which they are admitted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from bus.cache import Flow
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.shares import Group, Shares, groups_of, weight_of

AGEING_TOKENS = 16  # each step of waiting counts as this much cached prefix
MAX_RANKED = 64  # each ranked request costs a prefix match
MAX_PASSED_OVER = 25  # after this many admissions of others, a group with no place goes first


class _FlowQueue:
    def __init__(self) -> None:
        self.resuming: list[Sequence] = []
        self.arrivals: dict[Sequence, int] = {}  # the step of each arrival, oldest first

    def ranked(self, count: int, cached: Callable[[Sequence], int]) -> list[Sequence]:
        """Longest cached prefix first, with ageing against starvation."""
        fresh = list(islice(self.arrivals, count))
        if len(fresh) > 1:
            fresh.sort(key=lambda each: AGEING_TOKENS * self.arrivals[each] - cached(each))
        return self.resuming + fresh


class WaitingQueue:
    """A queue for each flow. Groups with equal shares take turns."""

    def __init__(self) -> None:
        self.steps = 0  # the clock for ageing, in scheduler steps
        self._sequences: dict[Sequence, None] = {}  # in the order in which they came
        self._queues: dict[Flow, _FlowQueue] = {}
        self._sizes: Counter[Group] = Counter()
        self.admissions = 0
        self._last_turn: dict[Group, int] = {}  # of each waiting group, in admissions

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def flows(self) -> Iterable[Flow]:
        return self._queues.keys()

    def add(self, sequence: Sequence) -> None:
        self._enter(sequence).arrivals[sequence] = self.steps

    def requeue(self, sequence: Sequence) -> None:
        """Requeues a preempted sequence. It goes first in its flow, and is never refused."""
        self._enter(sequence).resuming.insert(0, sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence not in self._sequences:
            return
        del self._sequences[sequence]
        queue = self._queues[sequence.flow]
        if queue.arrivals.pop(sequence, None) is None:
            queue.resuming.remove(sequence)
        if not (queue.arrivals or queue.resuming):
            del self._queues[sequence.flow]
        for group in groups_of(sequence.flow):
            self._sizes[group] -= 1
            if not self._sizes[group]:
                del self._sizes[group], self._last_turn[group]

    def admit(self, sequence: Sequence) -> None:
        """Removes the sequence, and sends its groups to the back of the round."""
        self.admissions += 1
        self._last_turn |= dict.fromkeys(groups_of(sequence.flow), self.admissions)
        self.discard(sequence)

    def to_refuse(self, newcomer: Sequence) -> Sequence:
        """Whom a full queue refuses: the newest of those who have the most in it."""
        arrivals = (each for each in self if each in self._queues[each.flow].arrivals)
        return Shares(arrivals).victim_for(newcomer.flow) or newcomer

    def ranked(self, running: Shares, cached: Callable[[Sequence], int]) -> list[Sequence]:
        """The admission order: at each level, the group with the smallest share goes first."""
        count = max(1, MAX_RANKED // len(self._queues))
        level: dict[Group, list[Sequence]] = {
            flow: queue.ranked(count, cached) for flow, queue in self._queues.items()
        }
        for _ in Flow._fields:
            siblings: dict[Group, dict[Group, list[Sequence]]] = defaultdict(dict)
            for group, sequences in level.items():
                siblings[group[:-1]][group] = sequences
            level = {parent: self._merged(each, running) for parent, each in siblings.items()}
        return level[()][:MAX_RANKED]

    def _merged(self, queues: dict[Group, list[Sequence]], running: Shares) -> list[Sequence]:
        """Orders sequences by the share that their group would hold with them."""
        ranks = {}
        for group, sequences in queues.items():
            last_turn = self._last_turn[group]
            is_overdue = self.admissions - last_turn >= MAX_PASSED_OVER
            for places, sequence in enumerate(sequences, running.places(group) + 1):
                share = 0 if is_overdue and places == 1 else places / weight_of(group)
                ranks[sequence] = share, last_turn
        return sorted(ranks, key=ranks.__getitem__)

    def _enter(self, sequence: Sequence) -> _FlowQueue:
        self._sequences[sequence] = None
        for group in groups_of(sequence.flow):
            self._sizes[group] += 1
            # A group that begins to wait goes just before the one that had the latest turn.
            self._last_turn.setdefault(group, self.admissions - 1)
        return self._queues.setdefault(sequence.flow, _FlowQueue())
