"""The history of each endpoint's cache: which prefixes it was sent, and which it has lost."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, repeat
from math import gcd
from typing import NamedTuple

from bus.cache import MarksReport
from bus.misses import CandidateScore, MissEvidence
from fleet.misses.lru import LruMap
from fleet.misses.reasons import Loss, PrefixState

MAX_LAST_USES = 80_000
MAX_MARKS = 40_000

LARGEST_BLOCK = 256
ASSUMED_BLOCK = 64  # until an engine has reported some reuse
HEADER_TOKENS = 16  # what a template puts after a prompt, and the next turn may not repeat
FULL_AT = 0.8  # of a stated capacity: replies take room too


class LastUse(NamedTuple):
    """When an endpoint last cached a segment, with its prompt-token counters at that time."""

    at: float
    sent: int
    computed: int


class SharedMaps:
    """The maps that all endpoints share, so that memory does not grow with the fleet."""

    def __init__(self) -> None:
        self.last_uses: LruMap[LastUse] = LruMap(MAX_LAST_USES)
        self.depths: LruMap[int] = LruMap(MAX_MARKS)  # each mark's position in tokens
        self.drops: LruMap[tuple[float, Loss]] = LruMap(MAX_MARKS)  # when and how marks were lost


class CacheHistory:
    def __init__(self, url: str, maps: SharedMaps) -> None:
        self.url = url
        self.boot_id = ""  # only ACE engines report one
        self.restarted_at = 0.0
        self._maps = maps
        self._seed = hash(url)
        self._sent = self._computed = 0  # prompt tokens so far
        self._min_capacity = 0  # in tokens, as proven by past hits
        self._block = 0

    @property
    def exact(self) -> bool:
        return bool(self.boot_id)

    def rounding_tolerance(self, cached_tokens: int) -> int:
        """The shortfall that block rounding explains. Block size is inferred from hits."""
        if self.exact:
            return HEADER_TOKENS  # a recurrent model resumes at the checkpoint before it
        block = gcd(self._block, cached_tokens)
        return (gcd(block, LARGEST_BLOCK) if block else ASSUMED_BLOCK) + HEADER_TOKENS

    def restarted(self, at: float) -> None:
        self.restarted_at = max(self.restarted_at, at)

    def reported(self, report: MarksReport) -> None:
        if self.boot_id not in ("", report.boot_id):
            self.restarted(report.at)
        self.boot_id = report.boot_id
        lasts = (memoryview(chain.hashes).cast("q")[-1] for chain in report.dropped)
        drop: tuple[float, Loss] = report.at, "flushed" if report.flushed else "evicted"
        self._maps.drops.update((mark ^ self._seed, drop) for mark in lasts)
        for chain in report.held:
            marks, sizes = (memoryview(each).cast("q") for each in (chain.hashes, chain.tokens))
            self._maps.depths.update(zip(marks, accumulate(sizes), strict=True))

    def last_use(self, hashes: Sequence[int]) -> tuple[int, LastUse | None]:
        """How many leading segments this endpoint has cached, and the last one's latest use."""
        last_uses, seed = self._maps.last_uses, self._seed
        depth = bisect_left(hashes, True, key=lambda each: last_uses.get(each ^ seed) is None)
        return depth, last_uses.get(hashes[depth - 1] ^ seed) if depth else None

    def remember(
        self, served: MissEvidence, hashes: Sequence[int], tokens: int, reused: int
    ) -> None:
        if served.cached_tokens:
            self._block = gcd(self._block, served.cached_tokens)
            self._update_min_capacity(hashes, tokens, served.cached_tokens)
        self._sent += tokens
        self._computed += tokens - reused
        keys = map(self._seed.__xor__, hashes[: served.covered])
        self._maps.last_uses.update(
            zip(keys, repeat(LastUse(served.at, self._sent, self._computed)))
        )

    def computed_since(self, use: LastUse) -> int:
        return self._computed - use.computed

    def prefix_state(
        self,
        served: MissEvidence,
        hashes: Sequence[int],
        use: LastUse,
        *,
        indexed: bool,
        tokens: int,
    ) -> PrefixState:
        """Why this endpoint failed to reuse a prefix of `tokens` tokens that it had cached."""
        if use.at < self.restarted_at <= served.ended_at:
            return "engine_restarted"
        if self.exact:
            # The gateway's index may have been a moment behind the engine's report.
            return self._reported_loss(served, hashes, use) or ("held" if indexed else "evicted")
        return "evicted" if self._could_have_evicted(served, use, tokens) else "held"

    def prefix_state_elsewhere(
        self,
        served: MissEvidence,
        hashes: Sequence[int],
        use: LastUse,
        seen: CandidateScore | None,
        wanted_tokens: int,
    ) -> PrefixState:
        """The state of a prefix on this endpoint, when the request was routed to another."""
        if seen and seen.standing in ("down", "failed"):
            return "held"
        if use.at < self.restarted_at <= served.ended_at:
            return "engine_restarted"
        if seen and seen.held_tokens is not None and seen.held_tokens < wanted_tokens:
            return self._reported_loss(served, hashes, use) or "evicted"
        return "held"

    def _reported_loss(
        self, served: MissEvidence, hashes: Sequence[int], use: LastUse
    ) -> Loss | None:
        """How an ACE engine lost the earliest of these segments that it dropped since `use`."""
        drops = (self._maps.drops.get(each ^ served.mark_mask ^ self._seed) for each in hashes)
        return next((loss for at, loss in filter(None, drops) if at > use.at), None)

    def _could_have_evicted(self, served: MissEvidence, use: LastUse, tokens: int) -> bool:
        """Whether enough tokens have arrived since `use` to fill the cache and evict the prefix."""
        if served.capacity_tokens and tokens > served.capacity_tokens:
            return True
        lost = tokens - (served.cached_tokens or 0)
        room = FULL_AT * served.capacity_tokens if served.capacity_tokens else self._min_capacity
        return 2 * self.computed_since(use) >= lost and self._sent - use.sent + tokens > room

    def _update_min_capacity(self, hashes: Sequence[int], tokens: int, cached_tokens: int) -> None:
        """A nearly full hit proves that the cache holds it plus all that was computed since."""
        if cached_tokens > FULL_AT * tokens and (use := self.last_use(hashes)[1]):
            outlasted = cached_tokens + self.computed_since(use)
            self._min_capacity = max(self._min_capacity, outlasted)
