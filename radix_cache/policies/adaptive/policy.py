"""The adaptive policy: a queue of leaves for each kind, ordered by age."""

from __future__ import annotations

from sortedcontainers import SortedList

from radix_cache.node import Node
from radix_cache.policies.adaptive.hazard import HazardModel
from radix_cache.policies.adaptive.history import Features, History, ReuseInterval
from radix_cache.policies.adaptive.priority_table import PriorityTable
from radix_cache.policies.base import Policy, Visit

REFIT_INTERVAL = 64  # in visits; short, since a stale fit can lose to LRU

QueueKey = tuple[float, int, int, Node]  # sorts by age; the numbers break ties


class Adaptive(Policy):
    """A prefix's priority rises until its reuse is due, then falls. So a kind's lowest-priority
    leaf is its oldest or its newest, and eviction compares only those."""

    def __init__(self) -> None:
        self._history = History()
        self._hazard_model = HazardModel()
        self._queues: dict[Features, SortedList[QueueKey]] = {}
        self._keys: dict[Node, tuple[Features, QueueKey]] = {}
        self._priorities: PriorityTable | None = None  # built at the first eviction after a fit
        self._stale: set[Features] = set()  # queues that changed since the last eviction

    def visit(self, visit: Visit, length: int, now: float) -> list[tuple[int, ReuseInterval]]:
        intervals = self._history.record(visit, length, now)
        if self._history.visits % REFIT_INTERVAL == 0:
            self._hazard_model.fit(self._history.table(), now)
            self._priorities = None
        return [(interval.length, interval) for interval in intervals]

    def offer(self, leaf: Node) -> None:
        interval: ReuseInterval = leaf.note or ReuseInterval(leaf.last_accessed)
        key = (interval.start, interval.number, leaf.node_id, leaf)
        if interval.kind not in self._queues:
            self._queues[interval.kind] = SortedList()
        self._queues[interval.kind].add(key)
        self._keys[leaf] = interval.kind, key
        self._stale.add(interval.kind)

    def withdraw(self, node: Node) -> None:
        if offered := self._keys.pop(node, None):
            kind, key = offered
            self._queues[kind].remove(key)
            if not self._queues[kind]:
                del self._queues[kind]
            self._stale.add(kind)

    def victim(self, now: float) -> Node | None:
        if not self._keys:
            return None
        if self._priorities is None:
            self._priorities, self._stale = (
                PriorityTable(self._hazard_model, list(self._queues)),
                set(self._queues),
            )
        for kind in self._stale:
            queue = self._queues.get(kind)
            self._priorities.mark(kind, (queue[0][0], queue[-1][0]) if queue else None)
        self._stale.clear()
        kind, newest = self._priorities.lowest(now)
        return self._queues[kind][-1 if newest else 0][-1]
