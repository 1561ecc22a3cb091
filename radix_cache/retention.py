"""Holds that outlast a request: sessions, protected prefixes and pins."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from math import inf

from radix_cache.calls import PinRefused
from radix_cache.events import EventKind
from radix_cache.keys import Prefix
from radix_cache.node import Node
from radix_cache.pool import PINNED, PROTECTED, SESSION
from radix_cache.store import Store
from radix_cache.trie import Trie

MAX_SESSIONS = 100_000  # past this, the one that has been quiet longest is closed


@dataclass(slots=True, eq=False)
class Hold:
    rank: int
    name: Hashable  # a protected prefix is named by its last node
    node: Node  # moves up as eviction takes the end of the prefix
    length: int  # as first held, which fixes where each component's references start
    expires: float

    def __lt__(self, other: Hold) -> bool:
        return self.expires < other.expires


class Holds:
    def __init__(
        self, trie: Trie, session_share: float, protected_share: float, pinned_share: float
    ) -> None:
        self.trie = trie
        self.session_share = session_share
        self.protected_share = protected_share
        self.pinned_share = pinned_share
        self.named: dict[int, OrderedDict[Hashable, Hold]] = {
            rank: OrderedDict() for rank in (SESSION, PROTECTED, PINNED)
        }
        self.ending_at: dict[Node, dict[Hold, None]] = {}
        self._expiry_heap: list[Hold] = []  # ended holds are removed lazily

    def protect(self, node: Node) -> None:
        self._begin(Hold(PROTECTED, node, node, node.depth, inf))
        self.keep_within_share()

    def keep_within_share(self) -> None:
        protected = self.named[PROTECTED]
        for store in self.trie.stores:
            limit = self.protected_share * store.device.capacity
            while store.device.retained[PROTECTED] > limit:
                self._end(next(iter(protected.values())))

    def hold_session(self, name: str, node: Node, expires: float) -> None:
        self._begin(Hold(SESSION, name, node, node.depth, expires))
        sessions = self.named[SESSION]
        pools = [pool for store in self.trie.stores for pool in store.pools]
        while len(sessions) > MAX_SESSIONS or any(
            pool.retained[SESSION] > self.session_share * pool.capacity for pool in pools
        ):
            self._end(next(iter(sessions.values())))

    def pin(self, name: str, node: Node, expires: float) -> None:
        """Pin, in place of any pin of that name; a refusal keeps the old one."""
        old = self.named[PINNED].get(name)
        before = [store.device.pinned for store in self.trie.stores]
        self._begin(Hold(PINNED, name, node, node.depth, expires))
        for store, pinned in zip(self.trie.stores, before, strict=True):
            total, limit = store.device.pinned, self._pin_limit(store)
            if total > limit:
                self.end(PINNED, name)
                if old:
                    self._begin(old)
                raise PinRefused(store.name, total - pinned, pinned, limit)

    def check_pin(self, prefix: Prefix) -> None:
        """Refuse a new pin that is sure not to fit, whether or not its prefix is stored yet."""
        trie, primary = self.trie, self.trie.primary
        end, known = trie.walk(prefix, trie.root)
        shared = next((node.depth for node in end.upward() if primary.retention(node) == PINNED), 0)
        needed = trie.layout.floor(trie.layout.elements(prefix)) - min(shared, known)
        pinned, limit = primary.device.pinned, self._pin_limit(primary)
        if primary.component.whole_path and pinned + needed > limit:
            raise PinRefused(primary.name, needed, pinned, limit)

    def end(self, rank: int, name: Hashable) -> bool:
        if hold := self.named[rank].get(name):
            self._end(hold)
        return hold is not None

    def end_all(self) -> None:
        """End every hold, the strongest last, which leaves its prefix the most recently used."""
        for holds in self.named.values():
            for hold in list(holds.values()):
                self._end(hold)

    def expire(self, now: float) -> None:
        while self._expiry_heap and self._expiry_heap[0].expires <= now:
            hold = heappop(self._expiry_heap)
            if self._is_active(hold):
                self._end(hold)

    def move_to_parent(self, leaf: Node) -> None:
        """Before a leaf is removed, shorten the holds that end there to its parent."""
        parent, protected = leaf.parent, self.named[PROTECTED]
        for hold in list(self.ending_at.get(leaf, ())):
            if parent is self.trie.root or (hold.rank == PROTECTED and parent in protected):
                self._end(hold)
                continue
            hold.node = parent
            self.ending_at.setdefault(parent, {})[hold] = None
            if hold.rank == PROTECTED:
                hold.name = parent
                protected[parent] = protected.pop(leaf)
                protected.move_to_end(parent, last=False)
        self.ending_at.pop(leaf, None)

    def _pin_limit(self, store: Store) -> int:
        return int(self.pinned_share * store.device.capacity)

    def _is_active(self, hold: Hold) -> bool:
        return self.named[hold.rank].get(hold.name) is hold

    def _begin(self, hold: Hold) -> None:
        for store in self.trie.stores:
            if store.component.per_element:
                self.trie.cut(hold.node, store.start(hold.length))
        # Add references before ending the hold of the same name, so that the overlap stays held.
        self._add_refs(hold, +1)
        self.end(hold.rank, hold.name)
        self.named[hold.rank][hold.name] = hold
        self.ending_at.setdefault(hold.node, {})[hold] = None
        if hold.expires < inf:
            heappush(self._expiry_heap, hold)
        if len(self._expiry_heap) > 2 * sum(map(len, self.named.values())):
            self._expiry_heap = list(filter(self._is_active, set(self._expiry_heap)))
            heapify(self._expiry_heap)

    def _end(self, hold: Hold) -> None:
        del self.named[hold.rank][hold.name]
        del self.ending_at[hold.node][hold]
        if not self.ending_at[hold.node]:
            del self.ending_at[hold.node]
        self._add_refs(hold, -1)

    def _add_refs(self, hold: Hold, change: int) -> None:
        for store in self.trie.stores:
            for node in hold.node.upward(store.start(hold.length)):
                before = store.retention(node)
                store.add_ref(node, hold.rank, change)
                if store is self.trie.primary and store.retention(node) != before:
                    self.trie.emit(EventKind.PIN if change > 0 else EventKind.UNPIN, node)
