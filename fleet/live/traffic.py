"""The fleet's recent requests as hashes and sizes, for the planner and for export as a trace."""

import threading
from collections import Counter, deque
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from bus.misses import MissEvidence, Verdict

MAX_REQUESTS = 20_000
MAX_SEGMENTS = 1_000_000

# The misses that another fleet might avoid, or whose reuse is not known.
_LOSSES = ("evicted", "paused", "rerouted", "engine_mismatch", "unknown")
_NOTICE_SECONDS = 1.0  # gateways may use a new endpoint this long before control sees it


class SentRequest(Struct, frozen=True, gc=False, kw_only=True):
    """Its three counts are the engine's. One that the engine did not report is None."""

    at: float
    ended_at: float
    destination: str
    endpoint: str
    hashes: bytes  # little-endian int64: the segments that the key's skills let an engine reuse
    tokens: bytes  # likewise: an estimate for every segment
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    protected_segments: int = 0
    lost_prefix: bool = False  # it may share more with earlier requests than `cached_tokens`
    after_wipe: bool = False  # a flush or a restart came between it and its prefix


class Traffic:
    """Write only on the event loop; read on any thread."""

    def __init__(self) -> None:
        self._sent: deque[SentRequest] = deque()
        self._segments = 0
        self._lock = threading.Lock()
        self._endpoints: Mapping[str, str] = {}
        self.changed_at: dict[str, float] = {}  # when each destination's endpoints last changed

    def add(self, served: MissEvidence, verdict: Verdict) -> None:
        marks = np.frombuffer(served.chain.hashes, "<i8")[: served.covered] ^ served.mark_mask
        sent = SentRequest(
            at=served.at,
            ended_at=served.ended_at,
            destination=served.destination,
            endpoint=served.endpoint,
            hashes=marks.tobytes(),
            tokens=served.chain.tokens,
            prompt_tokens=served.prompt_tokens,
            cached_tokens=served.cached_tokens,
            completion_tokens=served.completion_tokens,
            protected_segments=served.protected,
            lost_prefix=verdict.reason in _LOSSES or served.cached_tokens is None,
            after_wipe=verdict.reason in ("flushed", "engine_restarted"),
        )
        with self._lock:
            self._sent.append(sent)
            self._segments += len(sent.tokens) // 8
            while len(self._sent) > MAX_REQUESTS or self._segments > MAX_SEGMENTS:
                self._segments -= len(self._sent.popleft().tokens) // 8

    def set_endpoints(self, endpoints: Mapping[str, str], now: float) -> None:
        """`endpoints` maps the URL of each that is ready to the name of its destination."""
        before, self._endpoints = self._endpoints, endpoints
        changed = {destination for _, destination in before.items() ^ endpoints.items()}
        self.changed_at |= dict.fromkeys(changed & {*before.values()}, now - _NOTICE_SECONDS)

    def recent(self) -> list[SentRequest]:
        """The recent requests, oldest first."""
        with self._lock:
            sent = list(self._sent)
        return sorted(sent, key=lambda each: each.at)

    def requests_by_destination(self) -> Counter[str]:
        with self._lock:
            return Counter(each.destination for each in self._sent)


traffic = Traffic()
