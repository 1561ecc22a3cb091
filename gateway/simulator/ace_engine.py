"""A simulated engine that manages its cache as an ACE engine does."""

from gateway.simulator.engine import Engine
from gateway.simulator.trace import Request
from radix_cache import Prefix

# As in the engine's page allocator, which the gateway may not import.
PAGE_TOKENS = 16
BATCH_SHARE, MAX_BATCH_TOKENS = 1 / 32, 256
_NODES_PER_REQUEST = 16  # counting leaves visits every node, so a large tree is counted seldom


class AceEngine(Engine):
    """Protects static prefixes that recur, and loses some room to pages and to batched eviction."""

    def __init__(self, capacity_tokens: int, block_tokens: int, policy: str) -> None:
        super().__init__(capacity_tokens, block_tokens, policy)
        self._batch_tokens = min(capacity_tokens * BATCH_SHARE, MAX_BATCH_TOKENS)
        self._static_prefixes: set[int] = set()  # the last block of each that was seen
        self._leaves = self._requests_to_recount = 0

    def _unusable_blocks(self) -> int:
        """A branch begins and ends in a half-empty page, and part of the last batch lies free.

        The trace's own blocks lose room in the same way, and leave a stub at each turn's end.
        """
        self._requests_to_recount -= 1
        if self._requests_to_recount < 0:
            self._leaves = sum(not node.children and node.size > 1 for node in self.tree.nodes())
            self._requests_to_recount = self.tree.node_count // _NODES_PER_REQUEST
        in_pages = self._leaves * max(0, PAGE_TOKENS - self._block_tokens)
        in_batch = max(0, self._batch_tokens - PAGE_TOKENS) / 2
        return round((in_pages + in_batch) / self._block_tokens)

    def _retain(self, request: Request) -> None:
        static = request.blocks[: request.protected_tokens // self._block_tokens]
        if len(static):
            if static[-1] in self._static_prefixes:
                self.tree.protect(Prefix(static), request.at)
            self._static_prefixes.add(static[-1])
