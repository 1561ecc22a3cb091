"""What is known of each endpoint's cache: what it was given, and what it has lost since."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, repeat
from math import gcd
from typing import NamedTuple

from bus.cache import MarksReport
from bus.misses import CandidateScore, MissEvidence
from fleet.misses.reasons import Fate
from fleet.misses.recent import Recent

VISITS_REMEMBERED = 80_000
MARKS_REMEMBERED = 40_000

LARGEST_BLOCK = 256
ASSUMED_BLOCK = 64  # until an engine has reported some reuse
HEADER_TOKENS = 16  # what a template puts after a prompt, and the next turn may not repeat
FULL_AT = 0.8  # of a stated capacity: replies take room too


class Visit(NamedTuple):
    """A request that left its prompt there, and the endpoint's two clocks at its end."""

    at: float
    sent: int
    computed: int


class Ledgers:
    """Shared by all endpoints, so that memory does not grow with the fleet."""

    def __init__(self) -> None:
        self.visits: Recent[Visit] = Recent(VISITS_REMEMBERED)
        self.depths: Recent[int] = Recent(MARKS_REMEMBERED)  # a mark's tokens, by an ACE engine
        self.drops: Recent[float] = Recent(MARKS_REMEMBERED)  # when one reported a mark gone


class Cache:
    def __init__(self, url: str, ledgers: Ledgers) -> None:
        self.url = url
        self.boot_id = ""  # only ACE engines tell theirs
        self.restarted_at = 0.0
        self._ledgers = ledgers
        self._seed = hash(url)
        self._sent = self._computed = 0  # prompt tokens so far
        self._proven_tokens = 0  # it has held at least this many
        self._block = 0

    @property
    def exact(self) -> bool:
        return bool(self.boot_id)

    def slack(self, cached_tokens: int) -> int:
        """A shortfall under this is rounding. Engines that count whole blocks show their size."""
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
        self._ledgers.drops.update((mark ^ self._seed, report.at) for mark in lasts)
        for chain in report.held:
            marks, sizes = (memoryview(each).cast("q") for each in (chain.hashes, chain.tokens))
            self._ledgers.depths.update(zip(marks, accumulate(sizes), strict=True))

    def last_visit(self, hashes: Sequence[int]) -> tuple[int, Visit | None]:
        """How many of these segments it was given to keep, and when the last of them."""
        visits, seed = self._ledgers.visits, self._seed
        depth = bisect_left(hashes, True, key=lambda each: visits.get(each ^ seed) is None)
        return depth, visits.get(hashes[depth - 1] ^ seed) if depth else None

    def remember(
        self, served: MissEvidence, hashes: Sequence[int], tokens: int, reused: int
    ) -> None:
        if served.cached_tokens:
            self._block = gcd(self._block, served.cached_tokens)
            self._learn_size(hashes, tokens, served.cached_tokens)
        self._sent += tokens
        self._computed += tokens - reused
        keys = map(self._seed.__xor__, hashes[: served.covered])
        self._ledgers.visits.update(zip(keys, repeat(Visit(served.at, self._sent, self._computed))))

    def computed_since(self, visit: Visit) -> int:
        return self._computed - visit.computed

    def own_fate(
        self,
        served: MissEvidence,
        hashes: Sequence[int],
        visit: Visit,
        *,
        indexed: bool,
        tokens: int,
    ) -> Fate:
        """What became of a prefix of so many `tokens`, which this endpoint failed to reuse."""
        if visit.at < self.restarted_at <= served.ended_at:
            return "engine_restarted"
        if self.exact:
            # The gateway's index may have been a moment behind the engine's report.
            drops = (
                self._ledgers.drops.get(each ^ served.mark_mask ^ self._seed) for each in hashes
            )
            dropped = any(at is not None and at > visit.at for at in drops)
            return "evicted" if dropped or not indexed else "held"
        return "evicted" if self._could_have_evicted(served, visit, tokens) else "held"

    def fate_elsewhere(
        self, served: MissEvidence, visit: Visit, seen: CandidateScore | None, wanted_tokens: int
    ) -> Fate:
        """The same for a request that went to another endpoint, by what routing saw of this one."""
        if seen and seen.standing in ("down", "failed"):
            return "held"
        if visit.at < self.restarted_at <= served.ended_at:
            return "engine_restarted"
        if seen and seen.held_tokens is not None and seen.held_tokens < wanted_tokens:
            return "evicted"
        return "held"

    def _could_have_evicted(self, served: MissEvidence, visit: Visit, tokens: int) -> bool:
        """Tokens leave only to make room: enough must have come since to fill the cache."""
        if served.capacity_tokens and tokens > served.capacity_tokens:
            return True
        lost = tokens - (served.cached_tokens or 0)
        room = FULL_AT * served.capacity_tokens if served.capacity_tokens else self._proven_tokens
        return 2 * self.computed_since(visit) >= lost and self._sent - visit.sent + tokens > room

    def _learn_size(self, hashes: Sequence[int], tokens: int, cached_tokens: int) -> None:
        """A prompt that was reused nearly whole had outlasted all that was computed since."""
        if cached_tokens > FULL_AT * tokens and (visit := self.last_visit(hashes)[1]):
            outlasted = cached_tokens + self.computed_since(visit)
            self._proven_tokens = max(self._proven_tokens, outlasted)
