"""One endpoint as the queue sees it: places for requests, and room for their KV cache."""

from collections.abc import Mapping
from math import inf

from gateway.queue.concurrency import ConcurrencyLimit
from gateway.queue.turn import Turn
from gateway.queue.working_set import WorkingSet

# Cold turns are admitted up to this share of a cache. The rest is for live conversations to grow.
FILL = 0.96
# A token in a lower tier counts as this much room, since loading it back takes time.
TIER_WEIGHTS = {"device": 1.0, "host": 0.8, "disk": 0.5}


def usable_tokens(capacities: Mapping[str, int]) -> int:
    """The room in a cache that has these tiers."""
    return round(sum(tokens * TIER_WEIGHTS.get(tier, 0.0) for tier, tokens in capacities.items()))


class EndpointState:
    def __init__(self, url: str, capacity_tokens: int | None = None) -> None:
        self.url = url
        self.capacity_tokens = capacity_tokens  # None: unknown, so that only places are counted
        self.max_in_flight: int | None = None  # None: learned
        self.is_degraded = False  # it gets only the turns that no other endpoint can serve
        self.working_set = WorkingSet()
        self.concurrency = ConcurrencyLimit()
        self.requests = 0
        self.in_flight = 0  # places in use
        self.decoding = 0  # streams that have had their first token
        self.silent = 0  # streams that have not

    @property
    def limit(self) -> int | None:
        """The most requests that it takes at once, if that is known."""
        return self.max_in_flight or self.concurrency.knee

    @property
    def wake_at(self) -> float:
        """When it may next gain room or a place without any request ending."""
        return min(self.working_set.next_expiry, self.concurrency.grows_at)

    def has_place(self, places: int, now: float) -> bool:
        """A request that needs more places than the endpoint has runs alone."""
        needed = self.in_flight + places
        if not self.in_flight or needed <= (self.max_in_flight or self.concurrency.limit):
            return True
        if self.max_in_flight:
            return False
        self.concurrency.grow(now, self.decoding, self.silent)
        return needed <= self.concurrency.limit

    def holds(self, turn: Turn) -> bool:
        """Whether a turn is warm here: its conversation has room, or most of its prompt has."""
        if turn.previous in self.working_set.idle:
            return True
        static = sum(turn.sizes[: turn.static])
        return 2 * self.working_set.shared_tokens(turn) > turn.tokens + static

    def pause_excess(self, token_scale: float) -> None:
        """Pauses the idle conversations that the engine will evict for lack of room."""
        if self.capacity_tokens:
            self.working_set.shrink(self.capacity_tokens / token_scale)

    def shortfall(self, turn: Turn, token_scale: float) -> float:
        """The room that a cold turn lacks here. It fits if that is 0 or less."""
        used = self.working_set.tokens
        if not (self.capacity_tokens and used):
            return -inf
        needed = turn.room - self.working_set.shared_tokens(turn)
        return used + needed - FILL * self.capacity_tokens / token_scale
