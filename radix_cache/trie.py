"""The shape of the tree: finding, adding, splitting, merging and removing nodes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from radix_cache.calls import Freed
from radix_cache.components import Component
from radix_cache.events import Event, EventKind, Listener, NodeRow
from radix_cache.keys import WIDTH, Layout, Prefix
from radix_cache.node import Label, Node, Retention, Tier
from radix_cache.policies import Visit
from radix_cache.pool import NORMAL, PINNED, PROTECTED, SESSION
from radix_cache.store import Store

RETENTIONS = dict(zip((NORMAL, SESSION, PROTECTED, PINNED), Retention, strict=True))
MAX_LENGTH = 1 << 62  # longer than any prefix


class Trie:
    def __init__(
        self, components: Sequence[Component], layout: Layout, listener: Listener | None
    ) -> None:
        self.layout = layout
        self.listener = listener
        self.stores: list[Store] = []
        self.pool_count = 0
        for component in components:
            self.stores.append(Store(component, layout, self.pool_count))
            self.pool_count += len(self.stores[-1].pools)
        self.primary = self.stores[0]  # gives the sizes, and has the eviction policy
        self.by_name = {store.name: store for store in self.stores}
        # Checking the components that need least first keeps `usable` linear in the key.
        self._stores_by_reach = sorted(self.stores, key=lambda store: -store.start(MAX_LENGTH))
        self._ids = count()
        # Namespaces share the root, so an empty one leaves nothing behind.
        self.root = Node(next(self._ids), None, "", b"", 0, self.pool_count)
        self.node_count = 0

    def store(self, name: str) -> Store:
        if name not in self.by_name:
            raise ValueError(f"this tree has no {name!r} component, only {list(self.by_name)}")
        return self.by_name[name]

    def walk(self, prefix: Prefix, node: Node) -> tuple[Node, int]:
        """Follow a prefix down from `node`: the last node entered, and the elements that agree."""
        layout, packed = self.layout, prefix.packed
        end = prefix.count - layout.overlap
        last_page = end - layout.page_size
        page_bytes = (layout.page_size + layout.overlap) * WIDTH
        while (depth := node.depth) <= last_page:
            offset = depth * WIDTH
            page = packed[offset : offset + page_bytes]
            child = node.children.get(page if depth else (prefix.namespace, page))
            if child is None:
                break
            if child.depth > end or not packed.startswith(child.edge, offset):
                return child, depth + layout.shared(child.edge, packed, depth, end)
            node = child
        return node, node.depth

    def usable(self, prefix: Prefix, tier: Tier) -> tuple[Node, int]:
        """Like `walk` from the root, then back to where every component has what it needs."""
        node, length = self.walk(prefix, self.root)
        while length:
            for store in self._stores_by_reach:
                if gap := store.gap(node, length, tier):
                    # Every prefix that ends between the gap's first slot and here needs it too.
                    above = gap.parent.depth
                    length = self.layout.floor(above - above % store.ratio + store.ratio - 1)
                    node = gap if length > above else gap.parent
                    break
            else:
                break
        return node, length

    def continuation(self, prefix: Prefix, most: int) -> bytes:
        node, length = self.walk(prefix, self.root)
        if not 0 < length == self.layout.elements(prefix):
            return b""
        ids = node.edge[(prefix.count - node.parent.depth) * WIDTH :][: most * WIDTH]
        while len(ids) < most * WIDTH and node.children:
            node = next(reversed(node.children.values()))
            ids += node.edge[self.layout.overlap * WIDTH :][: most * WIDTH - len(ids)]
        return ids

    def add(self, parent: Node, namespace: str, edge: bytes, now: float) -> Node:
        """Add a leaf without slots under `parent`. The caller fills it and emits the event."""
        length = len(edge) // WIDTH - self.layout.overlap
        depth = parent.depth + length
        node = Node(next(self._ids), parent, namespace, edge, depth, self.pool_count)
        node.size, node.last_accessed = length, now
        parent.children[self.label(node)] = node
        self.node_count += 1
        return node

    def cut(self, node: Node, depth: int) -> Node:
        """The node at or above `node` that ends at `depth`, splitting one if need be."""
        while node.depth > depth:
            node = node.parent if node.parent.depth >= depth else self._split(node, depth)
        return node

    def _split(self, tail: Node, depth: int) -> Node:
        # The lower half keeps its identity, so whatever points at a prefix's end stays right.
        layout, length = self.layout, depth - tail.parent.depth
        edge = layout.cut(tail.edge, 0, length)
        head = self.add(tail.parent, tail.namespace, edge, tail.last_accessed)
        head.size = self.primary.component.tokens(tail.value, length)
        head.ref_count, head.hits, head.note = tail.ref_count, tail.hits, tail.note
        tail.edge = layout.cut(tail.edge, length, tail.length)
        tail.parent = head
        tail.size -= head.size
        head.children[self.label(tail)] = tail
        for store in self.stores:
            store.split(head, tail)
        if self.listener:
            self.listener(Event(EventKind.SPLIT, self.row(head), child=tail.node_id))
        return head

    def merge(self, heads: list[Node], tail: Node) -> None:
        """Fold a chain of only children, given from the top, into the node that ends it."""
        if self.listener:
            for head in reversed(heads):
                self.listener(Event(EventKind.MERGE, self.row(head), child=tail.node_id))
        for store in self.stores:
            store.merge(heads, tail)
        edges = [head.edge[: head.length * WIDTH] for head in heads]
        tail.edge = b"".join([*edges, tail.edge])
        tail.size += sum(head.size for head in heads)
        tail.parent = heads[0].parent
        tail.parent.children[self.label(tail)] = tail
        self.node_count -= len(heads)
        for head in heads:
            head.children.clear()

    def remove(self, leaf: Node, now: float, reason: str, freed: Freed) -> None:
        if self.listener:
            age = now - leaf.last_accessed
            self.listener(Event(EventKind.EVICT, self.row(leaf), reason=reason, age=age))
        for store in self.stores:
            store.refs.pop(leaf, None)
            for pool in store.pools:
                if entry := leaf.entries[pool.index]:
                    store.discard(entry, freed)
        del leaf.parent.children[self.label(leaf)]
        self.node_count -= 1

    def notify_policy(self, visit: Visit, end: Node, now: float) -> None:
        """Pass a finished visit to the policy, if there is one, and leave its notes on the path."""
        if not (self.primary.policy and visit.served and end.depth):
            return
        parts = self.primary.policy.visit(visit, end.depth, now)
        starts = [0, *(self.layout.floor(stop) for stop, _ in parts[:-1])]
        for start, (_, note) in zip(reversed(starts), reversed(parts), strict=True):
            above = self.cut(end, start)
            for node in end.upward(start):
                node.note = note
            end = above

    def contains(self, node: Node) -> bool:
        return node.parent.children.get(self.label(node)) is node

    def label(self, node: Node) -> Label:
        page = self.layout.cut(node.edge, 0, self.layout.page_size)
        return (node.namespace, page) if node.parent is self.root else page

    def row(self, node: Node) -> NodeRow:
        entry = self.primary.fastest(node)
        return NodeRow(
            node.node_id,
            None if node.parent is self.root else node.parent.node_id,
            node.namespace,
            node.depth,
            node.size,
            node.ref_count,
            node.last_accessed,
            node.hits,
            entry.pool.tier if entry else None,
            RETENTIONS[self.primary.retention(node)],
        )

    def emit(self, kind: EventKind, node: Node) -> None:
        if self.listener:
            self.listener(Event(kind, self.row(node)))
