"""Orders waiting turns by weighted fair queuing: priority, then tenant, then key, then end user.

At each level, the share that has been served the fewest tokens goes first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from bus.cache import Flow
from bus.catalog import PRIORITY_WEIGHTS
from gateway.queue.turn import Turn


class _Share:
    """A priority class, a tenant, a key or an end user."""

    def __init__(self, weight: int, served: float) -> None:
        self.weight = weight
        self.served = served  # tokens, divided by the weight
        self.waiting = 0
        self.virtual_time = 0.0  # what each child would have been served with perfect sharing
        self.children: dict[Hashable, _Share] = {}
        self.waiting_weight = 0  # of the children that have turns waiting
        self.turns: OrderedDict[Turn, None] = OrderedDict()  # only an end user has any

    def in_order(self, next_charge: float) -> Iterator[Turn]:
        def rank(child: _Share) -> tuple[float, int]:
            return child.served + next_charge / child.weight, child.waiting

        yield from self.turns
        for child in sorted((each for each in self.children.values() if each.waiting), key=rank):
            yield from child.in_order(next_charge)

    def charge(self, child: "_Share", tokens: int) -> None:
        child.served += tokens / child.weight
        self.virtual_time += tokens / (self.waiting_weight + (0 if child.waiting else child.weight))
        self.children = {
            name: each
            for name, each in self.children.items()
            if each.waiting or each.served > self.virtual_time
        }


class FairQueue:
    """Shares are counted only while something waits, since without contention all are served."""

    def __init__(self) -> None:
        self.turns: OrderedDict[Turn, None] = OrderedDict()  # in order of arrival
        self._root = _Share(1, 0.0)
        self._typical_charge = 1.0

    def __iter__(self) -> Iterator[Turn]:
        """The turn that is first in line, followed by those to try if that one cannot start."""
        return self._root.in_order(self._typical_charge)

    def add(self, turn: Turn) -> None:
        self.turns[turn] = self._count(turn.flow, 1).turns[turn] = None

    def remove(self, turn: Turn) -> None:
        del self.turns[turn], self._count(turn.flow, -1).turns[turn]
        if not self.turns:
            self._root = _Share(1, 0.0)

    def charge(self, flow: Flow, tokens: int) -> None:
        if self.turns and tokens > 0:
            self._typical_charge += (tokens - self._typical_charge) / 8
            for parent, child in self._path(flow):
                parent.charge(child, tokens)

    def backlog(self, flow: Flow) -> float:
        """About how many turns will be served before this flow has none waiting."""
        path = self._path(flow)
        turns = float(path[-1][1].waiting)
        for parent, child in reversed(path):
            turns = min(turns * parent.waiting_weight / child.weight, parent.waiting)
        return turns

    def _count(self, flow: Flow, change: int) -> _Share:
        """Changes the number of a flow's waiting turns, and returns its end user's share."""
        self._root.waiting += change
        for parent, child in self._path(flow):
            was_waiting = bool(child.waiting)
            child.waiting += change
            parent.waiting_weight += child.weight * (bool(child.waiting) - was_waiting)
        return child

    def _path(self, flow: Flow) -> list[tuple[_Share, _Share]]:
        """Each parent and child down to the end user. A share saves no credit while it is away."""
        path, parent = [], self._root
        for name in flow:
            if name not in parent.children:
                weight = PRIORITY_WEIGHTS[flow.priority] if parent is self._root else 1
                parent.children[name] = _Share(weight, parent.virtual_time)
            path.append((parent, parent.children[name]))
            parent = parent.children[name]
        return path
