"""What one endpoint holds, as a bounded tree of segment hashes."""

from collections import deque
from typing import NamedTuple

from bus.cache import Answered, Dispatched
from radix_cache import Evict, Prefix, RadixTree, Segments
from radix_cache.events import Listener

MAX_TOKENS = 16_000_000
RECENT_REQUESTS = 192


class PrefixMatch(NamedTuple):
    """The head of a prompt that an endpoint holds."""

    segments: int = 0
    is_tip: bool = False  # an earlier prompt ended just there, and none has gone on from it
    forks: bool = False  # earlier prompts diverge just there


class EndpointIndex:
    exact = False

    def __init__(self, on_event: Listener | None) -> None:
        self.tree = RadixTree(Segments(MAX_TOKENS), on_event=on_event)
        self.recent: deque[float] = deque(maxlen=RECENT_REQUESTS)  # when it was sent requests

    @property
    def capacity(self) -> int | None:
        """Tokens that the endpoint can hold, where the index knows."""
        return None

    @property
    def estimate_error(self) -> float | None:
        """How far expected reuse has lately been from reported, as a share of prompt tokens."""
        return None

    def match(self, prefix: Prefix) -> PrefixMatch:
        match = self.tree.match(prefix)
        if match.length < match.node.depth:
            return PrefixMatch(match.length)
        children = len(match.node.children)
        return PrefixMatch(
            match.length, is_tip=children == 0, forks=children > 1 and match.length > 0
        )

    def dispatched(self, event: Dispatched) -> None:
        raise NotImplementedError

    def answered(self, event: Answered) -> None:
        raise NotImplementedError

    def shrink(self, max_nodes: int, now: float) -> None:
        tree = self.tree
        if (capacity := self.capacity) and tree.used > capacity:
            tree.evict(Evict(tree.used - capacity, now))
        while (tree.node_count > max_nodes or tree.used > MAX_TOKENS) and tree.used:
            # A little more than is needed, as one sweep over many leaves costs less than many.
            tree.evict(Evict(tree.used // 500 + 1, now, trim=False, reason="index_full"))
