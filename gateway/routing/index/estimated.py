"""An outside engine's index: what it was sent, corrected by what it says it reused."""

from collections import OrderedDict, deque
from statistics import median_high

import numpy as np
from msgspec import Struct

from bus.cache import Answered, Dispatched
from gateway.routing.index.base import MAX_TOKENS, EndpointIndex
from radix_cache import FULL, Evict, Insert, Prefix
from radix_cache.events import Listener

# A shortfall this small is no eviction: engines count whole blocks, and our sizes are guesses.
BLOCK_TOKENS = 128
SIZE_TOLERANCE = 0.15
EVICTIONS_TO_LEARN = 3  # fewer may be a restart, or a template that rewrites history
GROWTH = 1.1
DECAY = 0.98  # the weight that running sums keep with each reply
MAX_OPEN = 10_000  # a gateway that dies never says how its requests ended


class Expectation(Struct, gc=False):
    """What the index believed when a request was sent."""

    prefix: Prefix
    at: float
    estimated_tokens: int
    held_segments: int
    held_tokens: int  # in the chain's measure
    last_used: float | None  # when the held part was; None if it may not be computed yet


class EstimatedIndex(EndpointIndex):
    def __init__(self, on_event: Listener | None) -> None:
        super().__init__(on_event)
        self._observed = on_event is not None
        self._open: OrderedDict[str, Expectation] = OrderedDict()
        self._stated_capacity: int | None = None
        self._learned_capacity: int | None = None
        self._sizes_at_eviction: deque[int] = deque(maxlen=2 * EVICTIONS_TO_LEARN - 1)
        self._has_reused = False
        self._counted = self._estimated = 1.0  # prompt tokens, by the engine and by us
        self._error = self._compared = 0.0

    @property
    def capacity(self) -> int | None:
        return self._stated_capacity or self._learned_capacity

    @property
    def estimate_error(self) -> float | None:
        return self._error / self._compared if self._compared else None

    def dispatched(self, event: Dispatched) -> None:
        self._stated_capacity = event.capacity_tokens
        if not event.chain.hashes:
            return
        prefix = Prefix(event.chain.hashes, event.chain.tenant)
        sizes = memoryview(event.chain.tokens).cast("q")
        match = self.tree.match(prefix)
        last_used = match.node.last_accessed
        computed = not self._open or last_used < next(iter(self._open.values())).at
        self._open[event.request_id] = Expectation(
            prefix,
            event.at,
            event.estimated_tokens or sum(sizes),
            match.length,
            sum(sizes[: match.length]),
            last_used if computed else None,
        )
        if len(self._open) > MAX_OPEN:
            self._open.popitem(last=False)
        if self._observed and match.length:
            self.tree.release(self.tree.acquire(prefix, event.at), event.at)  # announces the hit
        scale = self._counted / self._estimated
        tokens = np.array([round(size * scale) or 1 for size in sizes[match.length :]], np.int64)
        self.tree.insert(Insert(prefix, {FULL: tokens}, event.at))

    def answered(self, event: Answered) -> None:
        if (sent := self._open.pop(event.request_id, None)) is None:
            return
        if not event.served:
            self._undo_insert(sent, event.at)
        elif event.prompt_tokens:
            self._counted = self._counted * DECAY + event.prompt_tokens
            self._estimated = self._estimated * DECAY + sent.estimated_tokens
            if event.cached_tokens is not None:
                self._correct(sent, event.prompt_tokens, event.cached_tokens, event.at)

    def expire_open(self, before: float) -> None:
        """Stops waiting for answers to requests sent before this time."""
        while self._open and next(iter(self._open.values())).at < before:
            self._open.popitem(last=False)

    def drop_older(self, last_used: float, now: float, reason: str) -> None:
        """Forgets everything that has not been used since `last_used`."""
        pool = self.tree.pool()
        while (oldest := pool.oldest()) and oldest.node.last_accessed <= last_used:
            self.tree.evict(Evict(1, now, trim=False, reason=reason))

    def _correct(self, sent: Expectation, prompt: int, cached: int, now: float) -> None:
        expected = prompt * sent.held_tokens / sent.estimated_tokens
        self._error = self._error * DECAY + abs(expected - cached)
        self._compared = self._compared * DECAY + prompt
        # An engine that always says 0 tells nothing about what it evicts.
        self._has_reused |= cached > 0
        slack = BLOCK_TOKENS + SIZE_TOLERANCE * expected
        if cached < expected - slack and self._has_reused and sent.last_used is not None:
            # Engines evict the least recently used, so all that is older has gone too,
            # and what is newer was enough to fill the cache.
            self.drop_older(sent.last_used, now, "capacity")
            self._sizes_at_eviction.append(max(self.tree.used, prompt))
            if len(self._sizes_at_eviction) >= EVICTIONS_TO_LEARN:
                self._learned_capacity = median_high(self._sizes_at_eviction)
        elif cached > expected + slack and self._learned_capacity:
            self._learned_capacity = min(int(self._learned_capacity * GROWTH), MAX_TOKENS)

    def _undo_insert(self, sent: Expectation, now: float) -> None:
        """Removes what only this request added."""
        match = self.tree.match(sent.prefix)
        node = match.node
        if match.length > sent.held_segments and node.last_accessed == sent.at:
            kept = max(sent.held_segments, node.parent.depth)
            if not node.children:
                self.tree.drop(sent.prefix.head(kept + 1), now, "not_served")
