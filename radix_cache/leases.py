"""Leases: the locks that keep a running request's prefix in place."""

from radix_cache.calls import Lease
from radix_cache.events import EventKind
from radix_cache.node import Node
from radix_cache.pool import LOCKED
from radix_cache.trie import Trie


class Leases:
    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.open: set[Lease] = set()

    def check(self, lease: Lease) -> None:
        if lease not in self.open:
            raise ValueError("this lease was released already, or is another tree's")

    def take(self, node: Node, now: float, kind: EventKind) -> Lease:
        lease = Lease(0, 0, self.trie.root)
        self.open.add(lease)
        self.extend(lease, node, now, kind)
        return lease

    def extend(self, lease: Lease, end: Node, now: float, kind: EventKind) -> None:
        """Move a lease down to `end`, visiting only the nodes whose locks change."""
        for store in self.trie.stores:
            start, old_start = store.start(end.depth), store.start(lease.length)
            if start and store.component.per_element:
                self.trie.cut(end, start)
            for node in end.upward(max(start, lease.length)):
                store.add_ref(node, LOCKED, +1)
            if start > old_start:
                for node in lease.node.upward(old_start):
                    if node.depth <= start:
                        store.add_ref(node, LOCKED, -1)
        for node in end.upward(lease.length):
            node.ref_count += 1
            node.hits += kind is EventKind.HIT
            node.last_accessed = now
            lease.size += node.size
            self.trie.emit(kind, node)
        lease.node, lease.length = end, end.depth

    def release(self, lease: Lease, now: float) -> None:
        self.check(lease)
        self.open.remove(lease)
        if lease.visit:
            self.trie.notify_policy(lease.visit, lease.node, now)
        # Going upward queues each node behind its descendants, so the oldest is always a leaf.
        for store in self.trie.stores:
            for node in lease.node.upward(store.start(lease.length)):
                store.add_ref(node, LOCKED, -1)
        for node in lease.node.upward():
            node.ref_count -= 1
            node.last_accessed = now
            self.trie.emit(EventKind.TOUCH, node)
