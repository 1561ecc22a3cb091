"""A simulated engine: the real prefix tree as its cache, and a simple model of its load."""

import heapq
from collections import deque
from collections.abc import Sequence
from itertools import count

import numpy as np

from gateway.simulator.trace import Request
from radix_cache import FULL, Evict, Full, Insert, Lease, Prefix, RadixTree, Slots, Tier

# Roughly the speeds of an 8B model on one GPU. They affect only the load that routing sees.
PREFILL_TOKENS_PER_SECOND = 10_000
REPLY_TOKENS_PER_SECOND = 50


class Engine:
    """Prefills one request after another, and decodes any number of replies in parallel."""

    def __init__(self, capacity: int, host_capacity: int, block_tokens: int, policy: str) -> None:
        pools = Full(capacity // block_tokens, host=host_capacity // block_tokens)
        self.tree = RadixTree(pools, policy=policy)
        self._lowest_tier = Tier.HOST if pools.host else Tier.DEVICE
        self.queued_tokens = 0
        self._block_tokens = block_tokens
        self._prefills: deque[tuple[float, int]] = deque()  # (end time, tokens)
        self._reply_ends: list[float] = []  # a heap
        self._leases: list[tuple[float, int, Lease]] = []  # a heap, by the time that each ends
        self._order = count()

    @property
    def in_flight(self) -> int:
        return len(self._reply_ends)

    def advance(self, now: float) -> None:
        while self._prefills and self._prefills[0][0] <= now:
            self.queued_tokens -= self._prefills.popleft()[1]
        while self._reply_ends and self._reply_ends[0] <= now:
            heapq.heappop(self._reply_ends)
        while self._leases and self._leases[0][0] <= now:
            self._release_next(now)

    def tokens_in(self, blocks: int, request: Request) -> int:
        return min(blocks * self._block_tokens, request.prompt_tokens)

    def cached_tokens(self, request: Request) -> int:
        found = self.tree.match(Prefix(request.blocks), self._lowest_tier)
        return self.tokens_in(found.length, request)

    def serve(self, request: Request, pullable: int, next_use: Sequence[int] | None) -> int:
        """Caches the request, adds its work to the load, and returns its cached tokens."""
        found = self.tokens_in(self._cache(request, next_use), request)
        cached = max(found, pullable, request.precached_tokens)
        self._add_load(request, request.prompt_tokens - cached)
        return cached

    def _cache(self, request: Request, next_use: Sequence[int] | None) -> int:
        """A request of known duration locks its room for that long, as in a real engine.

        Any other is released before the eviction, so that a policy may choose to evict it.
        """
        tree, now, kept = self.tree, request.at, Prefix(request.kept_blocks)
        lease = tree.acquire(Prefix(request.blocks), now, self._lowest_tier)
        found = lease.length
        if missing := tree.missing(lease):
            self._make_room(missing[FULL], now)  # while the host's copy is still needed
            tree.finish(tree.load_back(lease, _slots(missing[FULL]), now), now)
        slots = _slots(len(kept) - found)
        tree.insert(Insert(kept, slots, now, lease, request.reply_tokens, next_use))
        while self._leases and tree.locked > tree.capacity:
            self._release_next(now)  # a real engine would have made it wait for that request
        if request.seconds is None or tree.locked > tree.capacity:
            tree.release(lease, now)
        else:
            heapq.heappush(self._leases, (now + request.seconds, next(self._order), lease))
        self._make_room(0, now)
        self._retain(request)
        return found

    def _make_room(self, blocks: int, now: float) -> None:
        tree = self.tree
        excess = tree.used + blocks + self._unusable_blocks() - tree.capacity
        if excess > 0 and (demotions := tree.evict(Evict(excess, now)).transfer):
            tree.finish(demotions, now)

    def _unusable_blocks(self) -> int:
        return 0

    def _retain(self, request: Request) -> None:
        """A plain engine keeps no prefix in preference to the others."""

    def _release_next(self, now: float) -> None:
        ends_at, _, lease = heapq.heappop(self._leases)
        self.tree.release(lease, min(ends_at, now))

    def _add_load(self, request: Request, uncached: int) -> None:
        start = self._prefills[-1][0] if self._prefills else request.at
        prefilled = start + uncached / PREFILL_TOKENS_PER_SECOND
        end = prefilled + request.reply_tokens / REPLY_TOKENS_PER_SECOND
        if request.seconds is not None:
            end = request.at + request.seconds
            prefilled = min(prefilled, end)
        self._prefills.append((prefilled, uncached))
        self.queued_tokens += uncached
        heapq.heappush(self._reply_ends, end)


def _slots(blocks: int) -> dict[str, Slots]:
    return {FULL: np.zeros(blocks, np.int8)}  # the tree only counts these slots
