"""Eviction: demote what a lower tier can take, drop the rest, and prune unusable leaves."""

from collections.abc import Iterable

from radix_cache.calls import Copy, Freed
from radix_cache.events import EventKind
from radix_cache.node import Node, Tier
from radix_cache.pool import BACKUP, PINNED, Entry, Pool
from radix_cache.retention import Holds
from radix_cache.store import Store
from radix_cache.trie import Trie


class EvictionPass:
    """One round of removals, gathering the slots it frees and the copies it calls for."""

    def __init__(self, trie: Trie, holds: Holds, now: float, reason: str) -> None:
        self.trie = trie
        self.holds = holds
        self.now = now
        self.reason = reason
        self.freed = Freed()
        self.copies: list[Copy] = []
        self._targets: tuple[Tier, ...] = (Tier.HOST, Tier.DISK)

    def shrink(self, store: Store, pool: Pool, goal: int, trim: bool = True) -> None:
        """Evict until the pool holds no more than `goal`, or nothing more may go."""
        while pool.used > goal and (entry := store.victim(pool, self.now)):
            lower = self._tier_below(store, entry)
            wanted = pool.used - goal if trim else entry.size
            if lower:
                wanted = min(wanted, self._room(store, lower, entry))
            if keep := store.component.keep(entry.slots, wanted):
                depth = (entry.node.parent.depth // store.ratio + keep) * store.ratio
                self.trie.cut(entry.node, self.trie.layout.floor(depth))
            if lower is None or entry.size > lower.room_for(entry.rank):
                self.drop_copy(store, entry)
            elif entry.node.entries[lower.index] or lower.used + entry.size <= lower.capacity:
                self._demote(store, entry, lower)
            else:
                # This may split or remove the victim, so the loop chooses again.
                self.shrink(store, lower, lower.capacity - entry.size)

    def demote_all_to_disk(self) -> None:
        """Demote everything straight to disk, the hottest last, so that it is what stays."""
        self._targets = (Tier.DISK,)
        for tier in (Tier.HOST, Tier.DEVICE):
            for store in self.trie.stores:
                if pool := store.pool(tier):
                    self.shrink(store, pool, 0)

    def _tier_below(self, store: Store, entry: Entry) -> Pool | None:
        if entry.rank != BACKUP:
            for pool in store.pools[store.pools.index(entry.pool) + 1 :]:
                if pool.tier in self._targets and self._room(store, pool, entry) > 0:
                    return pool
        return None

    def _room(self, store: Store, pool: Pool, entry: Entry) -> int:
        room = pool.room_for(entry.rank)
        return self.trie.layout.floor(room) if store.component.per_element else room

    def _demote(self, store: Store, entry: Entry, lower: Pool) -> None:
        node, pool = entry.node, entry.pool
        if node.entries[lower.index]:
            self.drop_copy(store, entry)
            return
        slots = lower.free_list.take(entry.size)
        start = store.first_element(node)
        self.copies.append(Copy(store.name, pool.tier, entry.slots, lower.tier, slots, node, start))
        # Copies run in order, so a lower tier's slots can be handed out again at once. The
        # device's are also written by the model: they stay with the copy until it is finished.
        store.discard(entry, Freed())
        store.attach(lower, node, slots)
        if store is self.trie.primary:
            self.trie.emit(EventKind.DEMOTE, node)

    def drop_copy(self, store: Store, entry: Entry) -> None:
        """Drop one tier's copy of a node. With the last copy, drop the nodes that depend on it."""
        node = entry.node
        last = sum(node.entries[pool.index] is not None for pool in store.pools) == 1
        if last and (store.component.whole_path or not node.children) and not self._is_locked(node):
            self.clear([node])
            return
        store.discard(entry, self.freed)
        if entry.rank != BACKUP:
            store.refresh(node)
            if store is self.trie.primary:
                self.trie.emit(EventKind.DEMOTE, node)

    def clear(self, tops: Iterable[Node]) -> None:
        """Remove these nodes and all below them, except what is leased or pinned."""
        for top in tops:
            for node in reversed(top.subtree()):
                if not node.children and not self._is_locked(node):
                    self._remove(node)
            if not self.trie.contains(top):
                self.prune(top.parent)

    def prune(self, node: Node) -> None:
        """Remove leaves, going up, at which no prefix can end because a component is missing."""
        while node.depth and not node.children and not self._is_locked(node):
            if all(store.fastest(node) or not store.slots_in(node) for store in self.trie.stores):
                return
            self._remove(node)
            node = node.parent

    def _remove(self, leaf: Node) -> None:
        self.holds.move_to_parent(leaf)
        self.trie.remove(leaf, self.now, self.reason, self.freed)

    def _is_locked(self, node: Node) -> bool:
        return node.ref_count > 0 or any(
            store.retention(node) == PINNED for store in self.trie.stores
        )
