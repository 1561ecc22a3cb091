"""A simulated engine: the real prefix tree as its cache, and a simple model of its load."""

import heapq
from collections import deque
from collections.abc import Sequence

import numpy as np

from gateway.simulator.trace import Request
from radix_cache import FULL, Evict, Full, Insert, Prefix, RadixTree

# Roughly the speeds of an 8B model on one GPU. They affect only the load that routing sees.
PREFILL_TOKENS_PER_SECOND = 10_000
REPLY_TOKENS_PER_SECOND = 50


class Engine:
    """Prefills one request after another, and decodes any number of replies in parallel."""

    def __init__(self, capacity_tokens: int, block_tokens: int, policy: str) -> None:
        self.tree = RadixTree(Full(capacity_tokens // block_tokens), policy=policy)
        self.queued_tokens = 0
        self._block_tokens = block_tokens
        self._prefills: deque[tuple[float, int]] = deque()  # (end time, tokens)
        self._reply_ends: list[float] = []  # a heap

    @property
    def in_flight(self) -> int:
        return len(self._reply_ends)

    def advance(self, now: float) -> None:
        while self._prefills and self._prefills[0][0] <= now:
            self.queued_tokens -= self._prefills.popleft()[1]
        while self._reply_ends and self._reply_ends[0] <= now:
            heapq.heappop(self._reply_ends)

    def tokens_in(self, blocks: int, request: Request) -> int:
        return min(blocks * self._block_tokens, request.prompt_tokens)

    def serve(self, request: Request, next_use: Sequence[int] | None) -> int:
        """Caches the prompt, adds its work to the load, and returns its cached tokens."""
        cached = self.tokens_in(self._cache_prompt(request, next_use), request)
        self._add_load(request, request.prompt_tokens - cached)
        return cached

    def _cache_prompt(self, request: Request, next_use: Sequence[int] | None) -> int:
        tree, prefix, now = self.tree, Prefix(request.blocks), request.at
        lease = tree.acquire(prefix, now)
        found = lease.length
        slots = np.zeros(len(prefix) - found, np.int8)  # the tree only counts these slots
        tree.insert(Insert(prefix, {FULL: slots}, now, lease, request.reply_tokens, next_use))
        tree.release(lease, now)
        # Eviction comes after the insert, so that a policy may choose to evict this prompt.
        if (excess := tree.used - tree.capacity) > 0:
            tree.evict(Evict(excess, now))
        return found

    def _add_load(self, request: Request, uncached: int) -> None:
        start = self._prefills[-1][0] if self._prefills else request.at
        prefilled = start + uncached / PREFILL_TOKENS_PER_SECOND
        self._prefills.append((prefilled, uncached))
        self.queued_tokens += uncached
        heapq.heappush(self._reply_ends, prefilled + request.reply_tokens / REPLY_TOKENS_PER_SECOND)
