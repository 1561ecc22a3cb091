"""A simulated engine that manages its cache as an ACE engine does."""

from gateway.simulator.engine import Engine
from gateway.simulator.trace import Request
from radix_cache import Prefix

# As in the engine's page allocator, which the gateway may not import.
PAGE_TOKENS = 16
BATCH_SHARE, MAX_BATCH_TOKENS = 1 / 32, 256
HEADROOM_SHARE, MAX_HEADROOM_TOKENS = 1 / 16, 1024
_NODES_PER_REQUEST = 16  # counting leaves visits every node, so a large tree is counted seldom


class AceEngine(Engine):
    """Protects static prefixes that recur, and loses some room to pages and to batched eviction."""

    def __init__(self, capacity: int, host_capacity: int, block_tokens: int, policy: str) -> None:
        super().__init__(capacity, host_capacity, block_tokens, policy)
        # On average, part of the last batch lies free, or with a host tier, most of the headroom.
        self._free_tokens = max(0, min(capacity * BATCH_SHARE, MAX_BATCH_TOKENS) - PAGE_TOKENS) / 2
        if host_capacity:
            self._free_tokens = 0.75 * min(capacity * HEADROOM_SHARE, MAX_HEADROOM_TOKENS)
        self._static_prefixes: set[int] = set()  # the last block of each that was seen
        self._leaves = self._requests_to_recount = 0

    def _unusable_blocks(self) -> int:
        """A branch begins and ends in a half-empty page.

        The trace's own blocks lose room in the same way, and leave a stub at each turn's end.
        """
        self._requests_to_recount -= 1
        if self._requests_to_recount < 0:
            self._leaves = sum(not node.children and node.size > 1 for node in self.tree.nodes())
            self._requests_to_recount = self.tree.node_count // _NODES_PER_REQUEST
        in_pages = self._leaves * max(0, PAGE_TOKENS - self._block_tokens)
        return round((in_pages + self._free_tokens) / self._block_tokens)

    def _retain(self, request: Request) -> None:
        static = request.blocks[: request.protected_tokens // self._block_tokens]
        if len(static):
            if static[-1] in self._static_prefixes:
                self.tree.protect(Prefix(static), request.at)
            self._static_prefixes.add(static[-1])
