"""A simulated engine: the real tree as its cache, and just enough of a clock to have a load."""

import heapq
from collections import deque
from collections.abc import Sequence

import numpy as np

from gateway.simulator.trace import Request
from radix_cache import FULL, Evict, Full, Insert, Prefix, RadixTree

# Of the order of an 8B model on one GPU. They shape the load that routing sees, and nothing else.
PREFILL_TOKENS_PER_SECOND = 10_000
REPLY_TOKENS_PER_SECOND = 50


class Engine:
    """Prefills one request after another, and writes any number of replies side by side."""

    def __init__(self, capacity_tokens: int, block_tokens: int, policy: str) -> None:
        self.tree = RadixTree(Full(capacity_tokens // block_tokens), policy=policy)
        self.queued_tokens = 0
        self._block_tokens = block_tokens
        self._prefills: deque[tuple[float, int]] = deque()  # when each ends, and its tokens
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
        """Returns the tokens that were cached."""
        cached = self.tokens_in(self._store(request, next_use), request)
        self._occupy(request, request.prompt_tokens - cached)
        return cached

    def _store(self, request: Request, next_use: Sequence[int] | None) -> int:
        tree, prefix, now = self.tree, Prefix(request.blocks), request.at
        lease = tree.acquire(prefix, now)
        found = lease.length
        slots = np.zeros(len(prefix) - found, np.int8)  # counted, and never read
        tree.insert(Insert(prefix, {FULL: slots}, now, lease, request.reply_tokens, next_use))
        tree.release(lease, now)
        # Evicting last leaves a policy free to keep none of this prompt.
        if (excess := tree.used - tree.capacity) > 0:
            tree.evict(Evict(excess, now))
        return found

    def _occupy(self, request: Request, uncached: int) -> None:
        start = self._prefills[-1][0] if self._prefills else request.at
        prefilled = start + uncached / PREFILL_TOKENS_PER_SECOND
        self._prefills.append((prefilled, uncached))
        self.queued_tokens += uncached
        heapq.heappush(self._reply_ends, prefilled + request.reply_tokens / REPLY_TOKENS_PER_SECOND)
