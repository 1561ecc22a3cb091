"""The prefix tree's one interface. Callers bring the time, the slots and any copying."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import inf

from radix_cache.calls import (
    Copy,
    Evict,
    Evicted,
    Freed,
    Insert,
    Inserted,
    Lease,
    Match,
    Run,
    Transfer,
)
from radix_cache.components import FULL, Component
from radix_cache.events import EventKind, Listener, NodeRow
from radix_cache.keys import Ids, Layout, Prefix
from radix_cache.leases import Leases
from radix_cache.node import Node, Slots, Tier
from radix_cache.operations import insertion, restart
from radix_cache.operations.audit import audit
from radix_cache.operations.compression import compress
from radix_cache.operations.eviction import EvictionPass
from radix_cache.operations.tiers import Transfers, to_load
from radix_cache.policies import POLICIES, Visit
from radix_cache.pool import PINNED, SESSION, Pool, concatenate
from radix_cache.retention import Holds
from radix_cache.trie import Trie


class RadixTree:
    """Cached prefixes for a model made of `components`. Use it from one thread at a time."""

    def __init__(
        self,
        *components: Component,
        page_size: int = 1,
        bigram: bool = False,
        policy: str = "lru",
        session_share: float = 1.0,
        protected_share: float = 0.25,
        pinned_share: float = 0.5,
        on_event: Listener | None = None,
    ) -> None:
        if not components or len({component.name for component in components}) < len(components):
            raise ValueError("a tree needs at least one component, each with a name of its own")
        if components[0].elements_per_slot > 1:
            raise ValueError("the first component gives nodes their tier: it cannot be compressed")
        if page_size < 1:
            raise ValueError(f"a page holds at least one element, not {page_size}")
        if policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r}: choose from {', '.join(POLICIES)}")
        if not all(0 <= share <= 1 for share in (session_share, protected_share, pinned_share)):
            raise ValueError("the session, protected and pinned shares lie between 0 and 1")
        self._trie = Trie(components, Layout(page_size, int(bigram)), on_event)
        policy_type = POLICIES[policy]
        if policy_type and components[0].whole_path:
            self._trie.primary.policy = policy_type()
        self._leases = Leases(self._trie)
        self._holds = Holds(self._trie, session_share, protected_share, pinned_share)
        self._transfers = Transfers(self._trie)

    # Serving a request

    def match(self, prefix: Prefix, tier: Tier = Tier.DEVICE) -> Match:
        """The longest head of `prefix` that is usable from `tier` or faster. Changes nothing."""
        trie = self._trie
        node, length = trie.usable(prefix, tier)
        above = node.parent
        size = node.size
        if length < node.depth:
            size = trie.primary.component.tokens(node.value, length - above.depth)
        while above.depth:
            size += above.size
            above = above.parent
        return Match(length, size, node)

    def acquire(
        self, prefix: Prefix, now: float, tier: Tier = Tier.DEVICE, *, hit: bool = True
    ) -> Lease:
        """Match, split at the match's end, and lock until `release`. `hit=False` counts no hit."""
        if not hit:
            return self._leases.take(self._usable_end(prefix, tier), now, EventKind.TOUCH)
        lease = self._leases.take(self._usable_end(prefix, tier), now, EventKind.HIT)
        whole = lease.length == self._trie.layout.floor(self._trie.layout.elements(prefix))
        lease.visit = Visit(prefix, len(prefix), lease.length, now, served=whole)
        return lease

    def slots(self, lease: Lease, component: str = FULL) -> Slots:
        """The device slots that a lease locks, in order. They end where its prefix does."""
        self._leases.check(lease)
        store = self._trie.store(component)
        runs = []
        for node in lease.node.upward(store.start(lease.length)):
            if entry := node.entries[store.device.index]:
                runs.append(entry.slots)
            elif store.slots_in(node):
                raise LookupError(f"{node} has no {component} slots on the device: load it back")
        return concatenate(runs[::-1])

    def insert(self, request: Insert) -> Inserted:
        """Store a prefix, and hand back the slots that it did not need. Never evicts."""
        if request.lease:
            self._leases.check(request.lease)
        inserted = insertion.insert(self._trie, request)
        if request.lease:
            self._leases.extend(request.lease, inserted.node, request.now, EventKind.TOUCH)
            if request.lease.visit:
                insertion.update_visit(request.lease.visit, request)
        else:
            insertion.touch(self._trie, request, inserted)
            self._prune_empty(inserted.node, request.now)
        return inserted

    def release(self, lease: Lease, now: float) -> None:
        """Unlock a prefix, which becomes the most recently used."""
        self._leases.release(lease, now)
        self._prune_empty(lease.node, now)

    # Lookups that neither lock nor change anything

    def known(self, prefix: Prefix) -> int:
        """How many leading elements the tree has seen, usable or not: where `prefix` branches."""
        return self._trie.walk(prefix, self._trie.root)[1]

    def continuation(self, prefix: Prefix, most: int) -> Prefix:
        """Up to `most` ids that followed all of `prefix`, along the newest branch."""
        return Prefix(self._trie.continuation(prefix, most), prefix.namespace)

    def locate(self, found: Match | Lease, component: str = FULL) -> list[Run]:
        """Where the fastest copy of each slot that a usable prefix needs lies, in order."""
        return self._trie.store(component).locate(found.node, found.length)

    # Eviction

    def evict(self, request: Evict) -> Evicted:
        """Take `amount` out of a device pool, or all that is evictable if that is less."""
        store = self._trie.store(request.component)
        self._holds.expire(request.now)
        self._holds.keep_within_share()
        eviction = self._eviction_pass(request.now, request.reason)
        eviction.shrink(store, store.device, store.device.used - request.amount, request.trim)
        return self._evicted(eviction)

    def drop(self, prefix: Prefix, now: float, reason: str = "dropped") -> Freed:
        """Remove the last element of `prefix` and all below it, except leases and pins."""
        trie, eviction = self._trie, self._eviction_pass(now, reason)
        node, length = trie.walk(prefix, trie.root)
        if 0 < length == trie.layout.floor(trie.layout.elements(prefix)):
            trie.cut(node, length - trie.layout.page_size)
            eviction.clear([node])
        return eviction.freed

    def flush(self, now: float, namespaces: Collection[str] | None = None) -> Freed:
        """Empty every tier, of all namespaces or of some, except leases and pins."""
        self._holds.expire(now)
        eviction = self._eviction_pass(now, "flushed")
        tops = self._trie.root.children.values()
        eviction.clear([top for top in tops if namespaces is None or top.namespace in namespaces])
        return eviction.freed

    def compress(self) -> int:
        """Merge chains of only children, and count the nodes saved. Visits the whole tree."""
        # A failed copy finds its nodes by their bounds, so those stay put while any is under way.
        return 0 if self._transfers.pending else compress(self._trie, self._holds)

    # Tiers

    def ready(self, lease: Lease) -> bool:
        """Whether all that a lease needs is on the device."""
        self._leases.check(lease)
        stores = self._trie.stores
        return not any(store.gap(lease.node, lease.length, Tier.DEVICE) for store in stores)

    def missing(self, lease: Lease) -> dict[str, int]:
        """The device slots that `load_back` needs, by component; empty if it needs none."""
        self._leases.check(lease)
        loads = {store.name: to_load(store, lease) for store in self._trie.stores}
        return {name: sum(entry.size for entry in load) for name, load in loads.items() if load}

    def load_back(self, lease: Lease, slots: Mapping[str, Slots], now: float) -> Transfer:
        """Plan the copies that bring a leased prefix into these device slots."""
        self._leases.check(lease)
        copies = self._transfers.plan_load(lease, slots)
        return self._transfers.begin(copies, self._leases.take(lease.node, now, EventKind.TOUCH))

    def finish(self, transfer: Transfer, now: float, failed: Collection[Copy] = ()) -> Freed:
        """Record that a transfer's copies were made. What a failed one carried becomes a miss."""
        eviction = self._eviction_pass(now, "copy_failed")
        self._transfers.finish(transfer, failed, eviction)
        if transfer.lease:
            self.release(transfer.lease, now)
        return eviction.freed

    def demote_all(self, now: float) -> Evicted:
        """For a clean stop: end all retention, and move to disk whatever is not leased."""
        self._holds.end_all()
        eviction = self._eviction_pass(now, "stopped")
        eviction.demote_all_to_disk()
        return self._evicted(eviction)

    def stored(self) -> list[restart.StoredNode]:
        """What lies on disk, for `restore`. Finish every transfer first."""
        if self._transfers.pending:
            raise ValueError("the disk is not written yet: finish every transfer first")
        return restart.stored(self._trie)

    def restore(self, records: Sequence[restart.StoredNode], now: float) -> list[Node]:
        """Fill an empty tree, a node for each record. A list that does not fit changes nothing."""
        return restart.restore(self._trie, records, now)

    # Retention. Each call covers the head of `prefix` that is usable, and returns its length.

    def protect(self, prefix: Prefix, now: float) -> int:
        """Evict this prefix only after all unprotected ones. Call again whenever it recurs."""
        self._holds.expire(now)
        primary = self._trie.primary
        if primary.component.whole_path:
            # One oversized prefix must not cost all the others their protection.
            limit = int(self._holds.protected_share * primary.device.capacity)
            prefix = prefix.head(limit + self._trie.layout.overlap)
        node = self._usable_end(prefix, Tier.DEVICE)
        if node.depth:
            self._holds.protect(node)
        return node.depth

    def pin(self, name: str, prefix: Prefix, now: float, lifetime: float | None = None) -> int:
        """Keep this prefix on the device. Raises `PinRefused` past the pins' share of a pool."""
        self._holds.expire(now)
        node = self._usable_end(prefix, Tier.DEVICE)
        if node.depth:
            self._holds.pin(name, node, inf if lifetime is None else now + lifetime)
        return node.depth

    def check_pin(self, prefix: Prefix) -> None:
        """Raise `PinRefused` already, if a new pin on all of `prefix` is sure to be refused."""
        self._holds.check_pin(prefix)

    def unpin(self, name: str) -> bool:
        return self._holds.end(PINNED, name)

    def hold_session(self, name: str, prefix: Prefix, now: float, lifetime: float) -> int:
        """Evict this prefix only after all normal ones, in place of the session's last prefix."""
        self._holds.expire(now)
        node = self._usable_end(prefix, Tier.DISK)
        if node.depth:
            self._holds.hold_session(name, node, now + lifetime)
        return node.depth

    def close_session(self, name: str) -> bool:
        return self._holds.end(SESSION, name)

    def expire(self, now: float) -> None:
        """End the pins and sessions whose time is up. Eviction does this by itself."""
        self._holds.expire(now)

    # Inspection. The four sizes are those of the first component's device pool.

    @property
    def capacity(self) -> int:
        return self._trie.primary.device.capacity

    @property
    def used(self) -> int:
        return self._trie.primary.device.used

    @property
    def evictable(self) -> int:
        return self._trie.primary.device.evictable

    @property
    def locked(self) -> int:
        return self._trie.primary.device.locked

    @property
    def node_count(self) -> int:
        return self._trie.node_count

    def pool(self, component: str = FULL, tier: Tier = Tier.DEVICE) -> Pool:
        """Any pool, to read its `capacity`, `used`, `evictable`, `locked` and `pinned`."""
        if (pool := self._trie.store(component).pool(tier)) is None:
            raise ValueError(f"the {component} component has no {tier} tier")
        return pool

    def nodes(self) -> list[Node]:
        """Every node, parents first."""
        return self._trie.root.subtree()[1:]

    def snapshot(self) -> list[NodeRow]:
        return [self._trie.row(node) for node in self.nodes()]

    def audit(
        self, free: Mapping[str, Ids] | None = None, held: Mapping[str, Ids] | None = None
    ) -> None:
        """Raise `AuditError` unless the tree is consistent and, given the caller's free and
        request-held device slots, every slot has exactly one owner."""
        copies = self._transfers.copies()
        audit(self._trie, self._leases.open, self._holds, copies, free, held or {})

    def _usable_end(self, prefix: Prefix, tier: Tier) -> Node:
        return self._trie.cut(*self._trie.usable(prefix, tier))

    def _eviction_pass(self, now: float, reason: str) -> EvictionPass:
        return EvictionPass(self._trie, self._holds, now, reason)

    def _evicted(self, eviction: EvictionPass) -> Evicted:
        return Evicted(
            eviction.freed, self._transfers.begin(eviction.copies) if eviction.copies else None
        )

    def _prune_empty(self, node: Node, now: float) -> None:
        # A leaf without slots is in no queue, so eviction would never come to it.
        while node.depth and not (node.children or node.ref_count or any(node.entries)):
            self._holds.move_to_parent(node)
            self._trie.remove(node, now, "empty", Freed())
            node = node.parent
