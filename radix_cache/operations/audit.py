"""Checks the tree's invariants: its shape, reference counts, queues and every slot's owner."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from radix_cache.calls import Copy, Lease
from radix_cache.keys import WIDTH, Ids
from radix_cache.node import Node, Slots, Tier
from radix_cache.pool import BACKUP, LOCKED, RANKS, Entry, Pool, concatenate
from radix_cache.retention import Holds
from radix_cache.store import Store
from radix_cache.trie import Trie


class AuditError(AssertionError):
    """The tree, or its caller's account of the slots, is inconsistent."""


def _require(condition: object, fault: str, subject: object) -> None:
    if not condition:
        raise AuditError(f"{subject}: {fault}")


def audit(
    trie: Trie,
    leases: Iterable[Lease],
    holds: Holds,
    copies: list[Copy],
    free: Mapping[str, Ids] | None,
    held: Mapping[str, Ids],
) -> None:
    nodes = trie.root.subtree()[1:]
    _check_shape(trie, nodes, leases)
    refs = [(LOCKED, lease.node, lease.length) for lease in leases]
    for named in holds.named.values():
        refs += [(hold.rank, hold.node, hold.length) for hold in named.values()]
    for store in trie.stores:
        _check_refs(store, refs)
        for pool in store.pools:
            owned = [entry.slots for entry in _check_pool(store, pool, nodes)]
            if pool is not store.device:
                _require(pool.used <= pool.capacity, "is overfull", (store.name, pool.tier.value))
                _check_owners(store, pool, [*owned, *pool.free_list.runs], pool.free_list.untouched)
            elif free is not None:
                owned += _in_flight(store, copies)
                owned += [np.asarray(ids.get(store.name, ()), np.int64) for ids in (free, held)]
                _check_owners(store, pool, owned, pool.capacity)


def _check_shape(trie: Trie, nodes: list[Node], leases: Iterable[Lease]) -> None:
    _require(len(nodes) == trie.node_count, "node count is wrong", "tree")
    _require(len({node.node_id for node in nodes}) == len(nodes), "node ids repeat", "tree")
    references = Counter(node for lease in leases for node in lease.node.upward())
    for node in nodes:
        _require(trie.contains(node), "its parent does not know it", node)
        _require(node.length > 0 and node.depth % trie.layout.page_size == 0, "bad bounds", node)
        _require(len(node.edge) == (node.length + trie.layout.overlap) * WIDTH, "bad key", node)
        _require(node.ref_count == references.pop(node, 0), "ref_count is wrong", node)
        _require(node.children or node.ref_count or any(node.entries), "is an empty leaf", node)
        if trie.primary.policy:
            resident = sum(child.value is not None for child in node.children.values())
            _require(node.resident_children == resident, "resident_children is wrong", node)
    _require(not references, "leased nodes were removed", "tree")


def _check_refs(store: Store, refs: list[tuple[int, Node, int]]) -> None:
    expected: dict[Node, list[int]] = {}
    for rank, end, length in refs:
        for node in end.upward(store.start(length)):
            expected.setdefault(node, [0] * len(RANKS))[rank] += 1
    _require(store.refs == expected, "references differ from the leases and holds", store.name)


def _check_pool(store: Store, pool: Pool, nodes: list[Node]) -> list[Entry]:
    name = (store.name, pool.tier.value)
    entries = [entry for node in nodes if (entry := node.entries[pool.index])]
    ranked, retained = [0] * len(RANKS), [0] * len(RANKS)
    for entry in entries:
        node = entry.node
        _require(
            0 < len(entry.slots) == store.slots_in(node), "has the wrong number of slots", node
        )
        _require(entry.size == store.component.size(entry.slots), "has the wrong size", node)
        retention = store.retention(node)
        rank = LOCKED if node in store.refs and store.refs[node][LOCKED] else retention
        due = (rank, retention) if entry is store.fastest(node) else (BACKUP, BACKUP)
        _require((entry.rank, entry.retention) == due, "has the wrong rank", node)
        ranked[entry.rank] += entry.size
        retained[entry.retention] += entry.size
    totals = (pool.used, pool.ranked, pool.retained)
    _require(totals == (sum(ranked), ranked, retained), "sizes are wrong", name)

    unseen = set(entries)
    for rank, queue in enumerate(pool.queues):
        link = queue.newer
        while isinstance(link, Entry):
            _require(link in unseen and link.rank == rank, "is in the wrong queue", link.node)
            unseen.remove(link)
            link = link.newer
    _require(not unseen, "entries are in no queue", name)
    return entries


def _in_flight(store: Store, copies: list[Copy]) -> list[Slots]:
    return [
        copy.source_slots if copy.source is Tier.DEVICE else copy.target_slots
        for copy in copies
        if copy.component == store.name and Tier.DEVICE in (copy.source, copy.target)
    ]


def _check_owners(store: Store, pool: Pool, owned: list[Slots], total: int) -> None:
    name = (store.name, pool.tier.value)
    slots, owners = np.unique(concatenate(owned), return_counts=True)
    _require(owners.max(initial=1) == 1, f"slots {slots[owners > 1][:8]} have two owners", name)
    _require(len(slots) == total, f"{len(slots)} slots have an owner, not {total}", name)
