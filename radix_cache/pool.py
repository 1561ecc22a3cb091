"""One component's memory in one tier: its entries, in eviction order."""

from __future__ import annotations

import numpy as np

from radix_cache.node import Node, Slots, Tier

# An entry's rank. Lower ranks are evicted first; the last two never are.
# A backup is a copy of something that a faster tier holds too.
BACKUP, NORMAL, SESSION, PROTECTED, PINNED, LOCKED = RANKS = range(6)

NO_SLOTS: Slots = np.empty(0, np.int64)


def concatenate(runs: list[Slots]) -> Slots:
    return np.concatenate(runs) if runs else NO_SLOTS


class ListNode:
    """A node of a circular LRU list. Unlike a dict, it lets a split insert in the middle."""

    __slots__ = ("newer", "older")

    def __init__(self) -> None:
        self.newer: ListNode = self
        self.older: ListNode = self


class Entry(ListNode):
    """The slots that one node has in one pool."""

    __slots__ = ("node", "pool", "rank", "retention", "size", "slots")

    def __init__(self, pool: Pool, node: Node, slots: Slots, size: int) -> None:
        self.pool = pool
        self.node = node
        self.slots = slots
        self.size = size
        self.rank = NORMAL
        self.retention = NORMAL  # the rank it has when no lease locks it


class Pool:
    """Entries queued by rank and then by age. Every operation takes constant time."""

    def __init__(self, index: int, tier: Tier, capacity: int) -> None:
        self.index = index  # into each node's entries
        self.tier = tier
        self.capacity = capacity
        self.used = 0
        self.ranked = [0 for _ in RANKS]
        self.retained = [0 for _ in RANKS]
        self.queues = [ListNode() for _ in RANKS]
        self.free_list = FreeList()  # stays unused on the device, whose slots the caller hands out

    @property
    def locked(self) -> int:
        """What eviction cannot take: leased or pinned."""
        return self.ranked[PINNED] + self.ranked[LOCKED]

    @property
    def pinned(self) -> int:
        return self.retained[PINNED]

    @property
    def evictable(self) -> int:
        return self.used - self.locked

    def room_for(self, rank: int) -> int:
        """The space to be had without evicting anything that outranks `rank`."""
        return self.capacity - sum(self.ranked[rank + 1 :])

    def oldest(self) -> Entry | None:
        for queue in self.queues[:PINNED]:
            if isinstance(queue.newer, Entry):
                return queue.newer
        return None

    def add(self, entry: Entry, after: ListNode | None = None) -> None:
        """Queue an entry as the newest of its rank, or else right after another."""
        older = after or self.queues[entry.rank].older
        entry.older, entry.newer = older, older.newer
        entry.older.newer = entry.newer.older = entry
        entry.node.entries[self.index] = entry
        self._count(entry, entry.size)

    def remove(self, entry: Entry) -> None:
        entry.older.newer, entry.newer.older = entry.newer, entry.older
        entry.node.entries[self.index] = None
        self._count(entry, -entry.size)

    def requeue(self, entry: Entry, rank: int, retention: int) -> None:
        """Make an entry the newest of `rank`."""
        if rank != entry.rank or retention != entry.retention:
            self._count(entry, -entry.size)
            entry.rank, entry.retention = rank, retention
            self._count(entry, entry.size)
        entry.older.newer, entry.newer.older = entry.newer, entry.older
        queue = self.queues[rank]
        entry.older, entry.newer = queue.older, queue
        entry.older.newer = queue.older = entry

    def refill(self, entry: Entry, slots: Slots, size: int) -> None:
        """Change an entry's slots, leaving it where it stands in its queue."""
        self._count(entry, size - entry.size)
        entry.slots, entry.size = slots, size

    def _count(self, entry: Entry, change: int) -> None:
        self.used += change
        self.ranked[entry.rank] += change
        self.retained[entry.retention] += change


class FreeList:
    """The unused slots of a lower tier, kept as runs, so that a large disk costs no memory."""

    def __init__(self) -> None:
        self.runs: list[Slots] = []
        self.untouched = 0  # this slot and all after it have never been handed out

    def take(self, count: int) -> Slots:
        taken = []
        while count and self.runs:
            run = self.runs.pop()
            if len(run) > count:
                self.runs.append(run[count:])
            taken.append(run[:count])
            count -= len(taken[-1])
        taken.append(np.arange(self.untouched, self.untouched + count))
        self.untouched += count
        return concatenate(taken)

    def give(self, slots: Slots) -> None:
        self.runs.append(slots)

    def reset(self, taken: Slots) -> None:
        """Make every slot free except `taken`."""
        self.untouched = int(taken.max(initial=-1)) + 1
        self.runs = [np.setdiff1d(np.arange(self.untouched), taken)]
