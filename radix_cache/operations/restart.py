"""The disk tier across a restart: list its nodes, and rebuild a tree from that list."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from radix_cache.events import EventKind
from radix_cache.keys import WIDTH
from radix_cache.node import Node, Slots, Tier
from radix_cache.pool import NO_SLOTS, Pool, concatenate
from radix_cache.trie import Trie


@dataclass(slots=True)
class StoredNode:
    parent: int | None  # its position in the list, always an earlier one
    namespace: str
    key: bytes
    slots: dict[str, Slots]  # by component that the disk has; none if it only leads to others
    last_accessed: float
    node_id: int = 0  # in the tree that listed it


def stored(trie: Trie) -> list[StoredNode]:
    disks = {store.name: disk for store in trie.stores if (disk := store.pool(Tier.DISK))}
    nodes = trie.root.subtree()[1:]
    wanted: set[Node] = set()
    for node in reversed(nodes):
        if node in wanted or any(node.entries[disk.index] for disk in disks.values()):
            wanted.update((node, node.parent))
    positions = {node: at for at, node in enumerate(filter(wanted.__contains__, nodes))}
    return [
        StoredNode(
            positions.get(node.parent),
            node.namespace,
            node.edge,
            _disk_slots(trie, node, disks),
            node.last_accessed,
            node.node_id,
        )
        for node in positions
    ]


def _disk_slots(trie: Trie, node: Node, disks: dict[str, Pool]) -> dict[str, Slots]:
    slots = {name: NO_SLOTS for name in disks if not trie.by_name[name].slots_in(node)}
    return slots | {name: e.slots for name, d in disks.items() if (e := node.entries[d.index])}


def restore(trie: Trie, records: Sequence[StoredNode], now: float) -> list[Node]:
    if trie.node_count:
        raise ValueError("only an empty tree can be restored")
    _check_nodes(trie, records)
    taken = {store.name: _slots_taken(trie, store.name, records) for store in trie.stores}

    nodes: list[Node] = []
    for record in records:
        parent = trie.root if record.parent is None else nodes[record.parent]
        nodes.append(trie.add(parent, record.namespace, record.key, now))
    # The old clock means nothing now, but its order does: oldest first, children before parents.
    for at in sorted(range(len(nodes)), key=lambda at: (records[at].last_accessed, -at)):
        for name, slots in records[at].slots.items():
            store = trie.by_name[name]
            if len(slots):
                store.attach(store.pools[-1], nodes[at], np.array(slots, np.int64))
    for store in trie.stores:
        if disk := store.pool(Tier.DISK):
            disk.free_list.reset(taken[store.name])
    for node in nodes:
        trie.emit(EventKind.INSERT, node)
    return nodes


def _check_nodes(trie: Trie, records: Sequence[StoredNode]) -> None:
    layout = trie.layout
    parents = {record.parent for record in records}
    labels = set()
    depths: dict[int | None, int] = {None: 0}
    for at, record in enumerate(records):
        length = len(record.key) // WIDTH - layout.overlap
        start = depths.get(record.parent, 0)
        depths[at] = start + length
        label = (record.parent, record.namespace, layout.cut(record.key, 0, layout.page_size))
        valid = (
            len(record.key) % WIDTH == 0
            and 0 < length == layout.floor(length)
            and label not in labels
            and (any(map(len, record.slots.values())) or at in parents)
            and (
                record.parent is None
                or (
                    0 <= record.parent < at and records[record.parent].namespace == record.namespace
                )
            )
            and all(
                len(slots) == trie.store(name).count(start, start + length)
                for name, slots in record.slots.items()
            )
        )
        if not valid:
            raise ValueError(f"stored node {at} does not fit this tree: discard the list")
        labels.add(label)


def _slots_taken(trie: Trie, name: str, records: Sequence[StoredNode]) -> Slots:
    slots = concatenate([record.slots[name] for record in records if name in record.slots])
    capacity = trie.store(name).component.disk
    if len(np.unique(slots[(slots >= 0) & (slots < capacity)])) < len(slots):
        raise ValueError(f"stored {name} slots repeat or lie outside the disk: discard the list")
    return slots
