"""The history of each endpoint's cache: which prefixes it was sent, and which it has lost."""

from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate, repeat
from math import gcd, inf, nextafter
from typing import NamedTuple

from msgspec import Struct, field

from bus.cache import MarksReport
from bus.misses import CandidateScore, MissEvidence
from fleet.misses.lru import LruMap
from fleet.misses.reasons import Loss, PrefixState
from gateway.dialects import DIALECTS, GENERIC

MAX_ENDPOINTS = 1_024
MAX_LAST_USES = 80_000
MAX_MARKS = 40_000

LARGEST_BLOCK = 256
ASSUMED_BLOCK = 64  # until an engine has reported some reuse
HEADER_TOKENS = 16  # what a template puts after a prompt, and the next turn may not repeat
FULL_AT = 0.8  # of a stated capacity: replies take room too


class LastUse(NamedTuple):
    """The request that last cached a segment, and the endpoint's token counters after it."""

    at: float
    ended_at: float
    sent: int
    computed: int
    tenant_marked: bool


class SentPrefix(NamedTuple):
    """The leading segments of a prompt that an endpoint was sent before."""

    hashes: Sequence[int]
    use: LastUse


class CacheHistory(Struct):
    url: str
    url_seed: int  # XOR makes a mark this URL's own key in a shared map
    name_seed: int  # the same for a segment, but a replica keeps it when its URL changes
    replica: str = ""
    boot_id: str = ""  # set while its evictions are reported
    reported_block: int = 0  # in tokens; set if the reports come from an outside engine's events
    booted_warm: bool = False  # it started with prefixes from its disk tier
    restarted_at: float = 0.0
    last_sent_at: float = 0.0
    sent: int = 0  # prompt tokens so far
    computed: int = 0
    min_capacity: int = 0  # in tokens, as proven by past hits
    block: int = 0

    @property
    def exact(self) -> bool:
        return bool(self.boot_id)

    @property
    def is_ace(self) -> bool:
        return self.exact and not self.reported_block

    def rounding_tolerance(self, cached_tokens: int) -> int:
        """The shortfall that block rounding explains. An unreported size is inferred from hits."""
        if self.exact:  # a recurrent model on ACE resumes at the checkpoint before the header
            return self.reported_block + HEADER_TOKENS
        block = gcd(self.block, cached_tokens)
        return (gcd(block, LARGEST_BLOCK) if block else ASSUMED_BLOCK) + HEADER_TOKENS

    def restarted(self, at: float) -> None:
        self.restarted_at = max(self.restarted_at, at)

    def could_have_evicted(self, served: MissEvidence, use: LastUse, tokens: int) -> bool:
        """Whether what has arrived since `use` may have displaced a prefix of `tokens` tokens."""
        if DIALECTS.get(served.engine, GENERIC).has_slots and self.sent > use.sent:
            return True
        if served.capacity_tokens and tokens > served.capacity_tokens:
            return True
        lost = tokens - (served.cached_tokens or 0)
        room = FULL_AT * served.capacity_tokens if served.capacity_tokens else self.min_capacity
        return 2 * (self.computed - use.computed) >= lost and self.sent - use.sent + tokens > room


class Caches(Struct):
    """The maps serve all endpoints together, so that memory does not grow with the fleet."""

    endpoints: dict[str, CacheHistory] = {}
    running_replicas: dict[str, str] = {}  # their names, by URL
    index_began_at: float = 0.0  # the gateways' index knows nothing of what was sent before
    last_uses: LruMap[LastUse] = field(default_factory=lambda: LruMap(MAX_LAST_USES))
    depths: LruMap[int] = field(default_factory=lambda: LruMap(MAX_MARKS))  # of marks, in tokens
    evicted_at: LruMap[float] = field(default_factory=lambda: LruMap(MAX_MARKS))
    flushed_at: LruMap[float] = field(default_factory=lambda: LruMap(MAX_MARKS))

    def at(self, url: str) -> CacheHistory:
        if url not in self.endpoints:
            if len(self.endpoints) >= MAX_ENDPOINTS:
                del self.endpoints[next(iter(self.endpoints))]
            self.endpoints[url] = CacheHistory(url, _seed(url), _seed(url))
        return self.endpoints[url]

    def serving(self, served: MissEvidence) -> CacheHistory:
        """The cache that served a request. A replica at a new URL takes its history along."""
        cache = self.at(served.endpoint)
        if served.replica and cache.replica != served.replica:
            if former := self.of_replica(served.replica):
                del self.endpoints[former.url]
                cache.restarted(nextafter(former.last_sent_at, inf))
                cache.sent, cache.computed = former.sent, former.computed
            cache.replica, cache.name_seed = served.replica, _seed(served.replica)
        cache.restarted(served.refused_at or 0.0)
        return cache

    def of_replica(self, name: str) -> CacheHistory | None:
        return next((each for each in self.endpoints.values() if each.replica == name), None)

    def replica_at(self, url: str) -> str:
        return self.running_replicas.get(url) or self.at(url).replica

    def reported(self, report: MarksReport) -> None:
        cache = self.at(report.endpoint)
        if cache.boot_id not in ("", report.boot_id):
            cache.restarted(report.at)
        cache.boot_id, cache.reported_block = report.boot_id, report.block_tokens
        if report.sequence == 0:
            cache.booted_warm = bool(report.held)
        lasts = (memoryview(chain.hashes).cast("q")[-1] for chain in report.dropped)
        dropped_at = self.flushed_at if report.flushed else self.evicted_at
        dropped_at.update((mark ^ cache.url_seed, report.at) for mark in lasts)
        for chain in report.held if cache.is_ace else ():
            marks, sizes = (memoryview(each).cast("q") for each in (chain.hashes, chain.tokens))
            self.depths.update(zip(marks, accumulate(sizes), strict=True))

    def sent_prefix(self, cache: CacheHistory, hashes: Sequence[int]) -> SentPrefix | None:
        last_uses, seed = self.last_uses, cache.name_seed
        depth = bisect_left(hashes, True, key=lambda each: last_uses.get(each ^ seed) is None)
        use = last_uses.get(hashes[depth - 1] ^ seed) if depth else None
        return use and SentPrefix(hashes[:depth], use)

    def remember(
        self, served: MissEvidence, hashes: Sequence[int], tokens: int, reused: int
    ) -> None:
        cache, cached = self.at(served.endpoint), served.cached_tokens or 0
        cache.block = gcd(cache.block, cached)
        prefix = self.sent_prefix(cache, hashes) if cached > FULL_AT * tokens else None
        if prefix:  # the cache held it, and all that was computed since
            outlasted = cached + cache.computed - prefix.use.computed
            cache.min_capacity = max(cache.min_capacity, outlasted)
        cache.sent += tokens
        cache.computed += tokens - reused
        cache.last_sent_at = max(cache.last_sent_at, served.at)
        use = LastUse(served.at, served.ended_at, cache.sent, cache.computed, served.tenant_marked)
        keys = map(cache.name_seed.__xor__, hashes[: served.covered])
        self.last_uses.update(zip(keys, repeat(use)))

    def state_here(
        self, served: MissEvidence, prefix: SentPrefix, *, indexed: bool, tokens: int
    ) -> PrefixState:
        """Why the endpoint that served a request did not reuse a prefix that it had cached."""
        cache = self.at(served.endpoint)
        if prefix.use.tenant_marked != served.tenant_marked:
            return "tenant_mark"
        if loss := self._loss(cache, served, prefix):
            return loss
        if prefix.use.ended_at > served.at:
            return "concurrent"
        if cache.exact and not indexed:
            return self._later_loss(cache, served, prefix)
        if cache.is_ace:
            return "held"
        # Where a segment ends among an outside engine's blocks is an estimate.
        return "evicted" if cache.could_have_evicted(served, prefix.use, tokens) else "held"

    def state_elsewhere(
        self,
        cache: CacheHistory,
        served: MissEvidence,
        prefix: SentPrefix,
        seen: CandidateScore | None,
        wanted_tokens: int,
    ) -> PrefixState:
        """The state of a prefix on this endpoint, when the request was routed to another."""
        if seen is None and cache.replica and cache.url not in self.running_replicas:
            return "engine_restarted"
        loss = self._loss(cache, served, prefix)
        if seen and seen.standing in ("down", "failed") and loss == "engine_restarted":
            return "held"  # its being down came first
        if loss or not seen or seen.held_tokens is None or seen.held_tokens >= wanted_tokens:
            return loss or "held"
        if cache.exact:
            return self._later_loss(cache, served, prefix)
        return "held" if prefix.use.at < self.index_began_at else "evicted"

    def _loss(self, cache: CacheHistory, served: MissEvidence, prefix: SentPrefix) -> Loss | None:
        """The loss that is on record between the prefix's last use and this request's end.

        A restart or a flush comes before an eviction, since no larger cache would have helped.
        """
        dropped = self._drop(cache, served, prefix, served.ended_at)
        restarted = prefix.use.at < cache.restarted_at <= served.ended_at
        return "engine_restarted" if restarted and not (cache.booted_warm and dropped) else dropped

    def _later_loss(self, cache: CacheHistory, served: MissEvidence, prefix: SentPrefix) -> Loss:
        """For a prefix that is gone. Only a mark's latest drop is kept, and may be a repeat."""
        return self._drop(cache, served, prefix, inf) or "evicted"

    def _drop(
        self, cache: CacheHistory, served: MissEvidence, prefix: SentPrefix, until: float
    ) -> Loss | None:
        """How an engine said that it dropped any of the prefix, since its last use."""
        keys = [each ^ served.mark_mask ^ cache.url_seed for each in prefix.hashes]

        def happened(dropped_at: LruMap[float]) -> bool:
            return any(
                prefix.use.at < at <= until for at in filter(None, map(dropped_at.get, keys))
            )

        if happened(self.flushed_at):
            return "flushed"
        return "evicted" if happened(self.evicted_at) else None


def _seed(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)
