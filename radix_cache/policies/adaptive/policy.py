"""Leaves queued by kind and age; the least worthy end of any queue is evicted."""

from __future__ import annotations

from sortedcontainers import SortedList

from radix_cache.node import Node
from radix_cache.policies.adaptive.chart import Chart
from radix_cache.policies.adaptive.history import History, Kind, Stay
from radix_cache.policies.adaptive.returns import Returns
from radix_cache.policies.base import Policy, Visit

VISITS_BETWEEN_LESSONS = 64  # few, since traffic changes and a stale lesson can lose to LRU

Place = tuple[float, int, int, Node]  # sorts by age; the numbers break ties


class Adaptive(Policy):
    """Worth rises with age until a prefix is due, then falls. So the least worthy leaf of a kind
    is its oldest or its newest, and a choice compares only those."""

    def __init__(self) -> None:
        self._history = History()
        self._returns = Returns()
        self._queues: dict[Kind, SortedList[Place]] = {}
        self._places: dict[Node, tuple[Kind, Place]] = {}
        self._chart: Chart | None = None  # drawn at the first eviction after a lesson
        self._stale: set[Kind] = set()  # queues that changed since the chart was last read

    def visit(self, visit: Visit, length: int, now: float) -> list[tuple[int, Stay]]:
        stays = self._history.record(visit, length, now)
        if self._history.visits % VISITS_BETWEEN_LESSONS == 0:
            self._returns.learn(self._history.table(), now)
            self._chart = None
        return [(stay.length, stay) for stay in stays]

    def offer(self, leaf: Node) -> None:
        stay: Stay = leaf.note or Stay(leaf.last_accessed)
        place = (stay.start, stay.number, leaf.node_id, leaf)
        if stay.kind not in self._queues:
            self._queues[stay.kind] = SortedList()
        self._queues[stay.kind].add(place)
        self._places[leaf] = stay.kind, place
        self._stale.add(stay.kind)

    def withdraw(self, node: Node) -> None:
        if offered := self._places.pop(node, None):
            kind, place = offered
            self._queues[kind].remove(place)
            if not self._queues[kind]:
                del self._queues[kind]
            self._stale.add(kind)

    def victim(self, now: float) -> Node | None:
        if not self._places:
            return None
        if self._chart is None:
            self._chart, self._stale = Chart(self._returns, list(self._queues)), set(self._queues)
        for kind in self._stale:
            queue = self._queues.get(kind)
            self._chart.mark(kind, (queue[0][0], queue[-1][0]) if queue else None)
        self._stale.clear()
        kind, newest = self._chart.lowest(now)
        return self._queues[kind][-1 if newest else 0][-1]
