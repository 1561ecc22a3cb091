"""The fleet's recent requests as hashes and sizes, for the planner and for export as a trace."""

import threading
from collections import deque

from msgspec import Struct

from bus.misses import MissEvidence

MAX_REQUESTS = 20_000
MAX_SEGMENTS = 1_000_000


class SentRequest(Struct, frozen=True, gc=False):
    at: float
    tenant: str
    hashes: bytes  # like `tokens`: little-endian int64, one item per segment
    tokens: bytes  # estimates
    prompt_tokens: int  # the engine's count, if it gave one
    completion_tokens: int


class Traffic:
    def __init__(self) -> None:
        self._sent: deque[SentRequest] = deque()
        self._segments = 0
        self._lock = threading.Lock()

    def add(self, served: MissEvidence) -> None:
        chain = served.chain
        sizes = memoryview(chain.tokens).cast("q")
        counts = served.prompt_tokens or sum(sizes), served.completion_tokens or 0
        with self._lock:
            self._sent.append(
                SentRequest(served.at, chain.tenant, chain.hashes, chain.tokens, *counts)
            )
            self._segments += len(sizes)
            while len(self._sent) > MAX_REQUESTS or self._segments > MAX_SEGMENTS:
                self._segments -= len(self._sent.popleft().hashes) // 8

    def recent(self) -> list[SentRequest]:
        """The recent requests, oldest first. Thread-safe."""
        with self._lock:
            sent = list(self._sent)
        return sorted(sent, key=lambda each: each.at)


traffic = Traffic()
