"""One component's pools, and the references (leases and holds) that rank their entries."""

from __future__ import annotations

from radix_cache.calls import Freed, Run
from radix_cache.components import Component
from radix_cache.keys import Layout
from radix_cache.node import Node, Slots, Tier
from radix_cache.policies import Policy
from radix_cache.pool import (
    BACKUP,
    LOCKED,
    NORMAL,
    PINNED,
    PROTECTED,
    RANKS,
    SESSION,
    Entry,
    Pool,
    concatenate,
)


class Store:
    def __init__(self, component: Component, layout: Layout, first_index: int) -> None:
        self.component = component
        self.name = component.name
        self.layout = layout
        self.ratio = component.elements_per_slot
        self.device = Pool(first_index, Tier.DEVICE, component.capacity)
        self.pools = [self.device]  # fastest first
        for tier, capacity in ((Tier.HOST, component.host), (Tier.DISK, component.disk)):
            if capacity:
                self.pools.append(Pool(first_index + len(self.pools), tier, capacity))
        self.refs: dict[Node, list[int]] = {}  # counts by rank; only for nodes that have any
        self.policy: Policy | None = None

    def pool(self, tier: Tier) -> Pool | None:
        return next((pool for pool in self.pools if pool.tier is tier), None)

    def start(self, length: int) -> int:
        """The first element that a prefix of `length` needs, counting in whole pages."""
        start = self.component.start(length)
        return self.layout.floor(start) if self.component.per_element else start

    def count(self, start: int, stop: int) -> int:
        """How many slots the elements from `start` to `stop` have."""
        return stop // self.ratio - start // self.ratio if self.component.per_element else 1

    def slots_in(self, node: Node) -> int:
        """A node that has none has no entry, and lacks nothing."""
        return self.count(node.parent.depth, node.depth)

    def first_element(self, node: Node) -> int:
        """The first element that a node's slots stand for."""
        return node.parent.depth if self.component.per_element else node.depth - 1

    def fastest(self, node: Node) -> Entry | None:
        for pool in self.pools:
            if entry := node.entries[pool.index]:
                return entry
        return None

    def gap(self, node: Node, length: int, tier: Tier) -> Node | None:
        """The last node of a prefix that lacks needed slots in `tier` and all faster ones."""
        if length < node.depth and not self.component.per_element:
            return node
        start, device = self.start(length), self.device.index
        while node.depth > start:
            if node.entries[device] is None and self.count(
                node.parent.depth, min(node.depth, length)
            ):
                entry = self.fastest(node)
                if entry is None or tier not in (entry.pool.tier, Tier.DISK):
                    return node
            node = node.parent
        return None

    def locate(self, end: Node, length: int) -> list[Run]:
        start, runs = self.start(length), []
        for node in end.upward(start):
            first = self.first_element(node)
            if not (stop := self.count(first, min(node.depth, length))):
                continue
            if (entry := self.fastest(node)) is None:
                raise LookupError(f"{node} has no {self.name} slots in any tier: match again")
            runs.append(Run(entry.pool.tier, entry.slots[max(0, start - first) : stop]))
        return runs[::-1]

    def attach(self, pool: Pool, node: Node, slots: Slots) -> None:
        pool.add(Entry(pool, node, slots, self.component.size(slots)))
        if self.policy and pool is self.device:
            node.parent.resident_children += 1
            self.policy.withdraw(node.parent)
        if self.policy or len(self.pools) > 1 or node in self.refs:
            self.refresh(node)  # otherwise it is already in the right queue

    def discard(self, entry: Entry, freed: Freed) -> None:
        """Take an entry out, and give its slots back to whoever hands them out."""
        entry.pool.remove(entry)
        if entry.pool is self.device:
            freed.add(self.name, entry.slots)
            if self.policy:
                entry.node.parent.resident_children -= 1
                self.policy.withdraw(entry.node)
                self._update_candidate(self.policy, entry.node.parent)
        else:
            entry.pool.free_list.give(entry.slots)

    def add_ref(self, node: Node, rank: int, change: int) -> None:
        counts = self.refs.get(node) or self.refs.setdefault(node, [0] * len(RANKS))
        counts[rank] += change
        if not any(counts):
            del self.refs[node]
        self.refresh(node)

    def retention(self, node: Node) -> int:
        if counts := self.refs.get(node):
            for rank in (PINNED, PROTECTED, SESSION):
                if counts[rank]:
                    return rank
        return NORMAL

    def refresh(self, node: Node) -> None:
        """Requeue a node as just used. Its refs hold its fastest copy; others are backups."""
        rank = retention = NORMAL
        if counts := self.refs.get(node):
            retention = self.retention(node)
            rank = LOCKED if counts[LOCKED] else retention
        for pool in self.pools:
            if entry := node.entries[pool.index]:
                pool.requeue(entry, rank, retention)
                rank = retention = BACKUP
        if self.policy:
            self._update_candidate(self.policy, node)

    def victim(self, pool: Pool, now: float) -> Entry | None:
        leaf = self.policy.victim(now) if self.policy and pool is self.device else None
        return leaf.entries[pool.index] if leaf else pool.oldest()

    def _update_candidate(self, policy: Policy, node: Node) -> None:
        policy.withdraw(node)
        entry = node.entries[self.device.index]
        if entry and entry.rank == NORMAL and not node.resident_children:
            policy.offer(node)

    def split(self, head: Node, tail: Node) -> None:
        """Give a new upper half its part of the slots, the same refs and the same age."""
        if not self.component.per_element:
            return
        if tail in self.refs:
            self.refs[head] = self.refs[tail].copy()
        if self.policy and tail.entries[self.device.index]:
            head.resident_children = 1
        count = self.slots_in(head)
        for pool in self.pools:
            if count and (entry := tail.entries[pool.index]):
                # Copies, because a view would keep the other half's memory alive.
                slots = entry.slots[:count].copy()
                upper = Entry(pool, head, slots, self.component.size(slots))
                upper.rank, upper.retention = entry.rank, entry.retention
                pool.refill(entry, entry.slots[count:].copy(), entry.size - upper.size)
                pool.add(upper, after=entry)
                if not len(entry.slots):
                    pool.remove(entry)

    def can_merge(self, head: Node, tail: Node) -> bool:
        """Whether one node can stand for both, and lose neither a slot nor a hold's bounds."""
        if head in self.refs or tail in self.refs:
            return False
        if not self.component.per_element:
            return self.fastest(head) is None
        if head.depth <= self.start(tail.depth) and self.fastest(head):
            return False  # the head is outside the window, and must stay evictable alone
        return not self.slots_in(head) or all(
            (head.entries[pool.index] is None) == (tail.entries[pool.index] is None)
            for pool in self.pools
        )

    def merge(self, heads: list[Node], tail: Node) -> None:
        for pool in self.pools:
            head_entries = [upper for head in heads if (upper := head.entries[pool.index])]
            if head_entries and (entry := tail.entries[pool.index]):
                for upper in head_entries:
                    pool.remove(upper)
                slots = concatenate([part.slots for part in (*head_entries, entry)])
                pool.refill(entry, slots, self.component.size(slots))
