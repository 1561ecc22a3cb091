"""Transfers between tiers: planning a load, and updating the tree when its copies finish."""

from collections.abc import Collection, Mapping

import numpy as np

from radix_cache.calls import Copy, Lease, Transfer
from radix_cache.events import EventKind
from radix_cache.node import Slots, Tier
from radix_cache.operations.eviction import EvictionPass
from radix_cache.pool import Entry
from radix_cache.store import Store
from radix_cache.trie import Trie


def to_load(store: Store, lease: Lease) -> list[Entry]:
    """The entries that a lease needs and that lie in a lower tier, from the top down."""
    fastest = map(store.fastest, lease.node.upward(store.start(lease.length)))
    return [entry for entry in fastest if entry and entry.pool is not store.device][::-1]


class Transfers:
    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.pending: list[Transfer] = []  # oldest first

    def copies(self) -> list[Copy]:
        return [copy for transfer in self.pending for copy in transfer.copies]

    def begin(self, copies: list[Copy], lease: Lease | None = None) -> Transfer:
        self.pending.append(Transfer(copies, lease))
        return self.pending[-1]

    def plan_load(self, lease: Lease, slots: Mapping[str, Slots]) -> list[Copy]:
        copies = []
        for name in slots:
            self.trie.store(name)
        for store in self.trie.stores:
            entries, given = to_load(store, lease), slots.get(store.name, np.empty(0, np.int64))
            needed = sum(entry.size for entry in entries)
            if len(given) != needed:
                raise ValueError(f"this load takes {needed} {store.name} slots, not {len(given)}")
            for entry in entries:
                target, given = given[: entry.size].copy(), given[entry.size :]
                node, tier = entry.node, entry.pool.tier
                start = store.first_element(node)
                copies.append(Copy(store.name, tier, entry.slots, Tier.DEVICE, target, node, start))
        return copies

    def finish(self, transfer: Transfer, failed: Collection[Copy], eviction: EvictionPass) -> None:
        if not self.pending or transfer is not self.pending[0]:
            raise ValueError("finish each transfer once, in the order that the tree gave them out")
        for copy in failed:
            copy.spoiled = True
        for position, copy in enumerate(transfer.copies):
            store = self.trie.by_name[copy.component]
            if copy.source is Tier.DEVICE:
                eviction.freed.add(store.name, copy.source_slots)
            if copy.spoiled:
                self._fail_copy(store, copy, self.copies()[position + 1 :], eviction)
            elif copy.target is Tier.DEVICE:
                self._complete_load(store, copy, eviction)
        del self.pending[0]

    def _complete_load(self, store: Store, copy: Copy, eviction: EvictionPass) -> None:
        # The node may have been split since, or filled by an insert or another load.
        for node in copy.node.upward(copy.start):
            stop = store.count(copy.start, node.depth)
            slots = copy.target_slots[stop - store.slots_in(node) : stop].copy()
            if node.entries[store.device.index] or not len(slots):
                eviction.freed.add(store.name, slots)
                continue
            store.attach(store.device, node, slots)
            if store is self.trie.primary:
                self.trie.emit(EventKind.PROMOTE, node)

    def _fail_copy(
        self, store: Store, copy: Copy, later: list[Copy], eviction: EvictionPass
    ) -> None:
        """Forget the lower-tier data that a failed copy could not read, or did not write."""
        if copy.target is Tier.DEVICE:
            eviction.freed.add(store.name, copy.target_slots)
            tier, bad = copy.source, copy.source_slots
        else:
            tier, bad = copy.target, copy.target_slots
        for other in later:
            reads_here = other.component == store.name and other.source is tier
            if reads_here and np.isin(other.source_slots, bad).any():
                other.spoiled = True
        pool = store.pool(tier)
        for node in copy.node.upward(copy.start):
            if pool and (entry := node.entries[pool.index]):
                eviction.drop_copy(store, entry)
