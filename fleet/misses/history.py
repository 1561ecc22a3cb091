"""The history of what each tenant sent to each endpoint, from which misses are classified.

Hashes differ from tenant to tenant, so one bounded memory serves them all.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from bus.cache import IndexEvent, MarksReport, Restarted
from bus.misses import Diagnosis, MissEvidence, SpanState, Verdict
from fleet.misses.caches import CacheHistory, SharedMaps
from fleet.misses.changes import Comparison, LineHistory, compare
from fleet.misses.lru import LruMap
from fleet.misses.reasons import CachedPrefix, Decision, MissInputs, decide
from fleet.misses.spans import spans_of
from fleet.misses.token_scale import TokenScale

MAX_SEGMENTS = 80_000
MAX_PROMPTS = 40_000
MAX_ENDPOINTS = 1_024


class PromptEnd(NamedTuple):
    """An earlier prompt ended with this segment."""

    tokens: int | None
    continued: bool = False


class History:
    def __init__(self) -> None:
        self._first_sent: LruMap[float] = LruMap(MAX_SEGMENTS)
        self._prompt_ends: LruMap[PromptEnd] = LruMap(MAX_PROMPTS)
        self._lines = LineHistory()
        self._maps = SharedMaps()
        self._caches: dict[str, CacheHistory] = {}

    def cache(self, url: str) -> CacheHistory:
        if url not in self._caches:
            if len(self._caches) >= MAX_ENDPOINTS:
                del self._caches[next(iter(self._caches))]
            self._caches[url] = CacheHistory(url, self._maps)
        return self._caches[url]

    def apply(self, fact: IndexEvent) -> None:
        if isinstance(fact, MarksReport):
            self.cache(fact.endpoint).reported(fact)
        elif isinstance(fact, Restarted):
            self.cache(fact.endpoint).restarted(fact.at)

    def classify(self, served: MissEvidence, now: float) -> Verdict:
        """Classifies a request, then adds it to the history."""
        hashes = memoryview(served.chain.hashes).cast("q").tolist()
        cache = self.cache(served.endpoint)
        cache.restarted(served.refused_at or 0.0)
        scale = TokenScale(served, lambda segments: self._counted(served, hashes[segments - 1]))
        inputs = self._gather(served, hashes, scale)
        verdict = _verdict(served, scale, inputs, decide(inputs), now)

        self._first_sent.touch(hashes, served.at)
        if self._prompt_ends.get(hashes[-1]) is None:
            self._prompt_ends.update([(hashes[-1], PromptEnd(served.prompt_tokens))])
        reused = served.cached_tokens
        if reused is None:
            reused = scale.tokens(min(inputs.sent_before, served.covered))
        cache.remember(served, hashes, scale.total, min(reused, scale.total))
        return verdict

    def _gather(self, served: MissEvidence, hashes: list[int], scale: TokenScale) -> MissInputs:
        cache, cached = self.cache(served.endpoint), served.cached_tokens

        def is_new(segment: int) -> bool:
            first_sent = self._first_sent.get(segment)
            return first_sent is None or first_sent >= served.at

        # The gateway's index also knows of requests that are still running.
        indexed = max(each.held_tokens or 0 for each in served.considered)
        known = max(bisect_left(hashes, True, key=is_new), _segments_in(scale, indexed))
        reached = None if cached is None else cached + cache.rounding_tolerance(cached)
        fell_short = reached is not None and reached <= scale.at_least(known)
        return MissInputs(
            endpoint=served.endpoint,
            cached_tokens=cached,
            obeys_skills=cache.exact,
            covered=served.covered,
            segments=len(hashes),
            sent_before=known,
            fell_short=fell_short,
            paused=served.paused,
            copies=self._copies(served, hashes[:known], scale, reached or 0) if fell_short else (),
            comparison=self._compare(served, hashes, known),
        )

    def _compare(self, served: MissEvidence, hashes: list[int], known: int) -> Comparison:
        matches = self._lines.match(served, hashes, known)
        if known == len(hashes) or self._first_sent.get(hashes[known]):
            return Comparison()  # its lines are known only from a later request
        end = self._prompt_ends.get(hashes[known - 1]) if known else None
        if end and not end.continued:
            # This prompt continues a conversation. Text that its new turns quote is no change.
            self._prompt_ends.update([(hashes[known - 1], end._replace(continued=True))])
            return Comparison()
        return compare(matches) if matches else Comparison()

    def _copies(
        self, served: MissEvidence, known: list[int], scale: TokenScale, reached: int
    ) -> list[CachedPrefix]:
        found = sorted(self._each_copy(served, known, scale, reached), reverse=True)
        return [copy for _, copy in found]

    def _each_copy(
        self, served: MissEvidence, known: list[int], scale: TokenScale, reached: int
    ) -> Iterator[tuple[int, CachedPrefix]]:
        considered = {each.url: each for each in served.considered}
        for url in self._caches.keys() | considered.keys():
            cache, seen = self.cache(url), considered.get(url)
            depth, use = cache.last_use(known)
            indexed = _segments_in(scale, seen.held_tokens or 0) if seen else 0
            if use and scale.at_least(depth) >= reached:
                if url == served.endpoint:
                    state = cache.prefix_state(
                        served,
                        known[:depth],
                        use,
                        indexed=indexed >= depth,
                        tokens=scale.tokens(depth),
                    )
                else:
                    state = cache.prefix_state_elsewhere(
                        served, known[:depth], use, seen, scale.estimates[depth]
                    )
                yield depth, CachedPrefix(url, state, use.at)
            elif scale.at_least(indexed) >= reached:
                yield indexed, CachedPrefix(url, "held", served.at)

    def _counted(self, served: MissEvidence, segment: int) -> int | None:
        if self.cache(served.endpoint).exact:
            return self._maps.depths.get(segment ^ served.mark_mask)
        end = self._prompt_ends.get(segment)
        return end.tokens if end else None


def _segments_in(scale: TokenScale, estimated_tokens: int) -> int:
    return bisect_right(scale.estimates, estimated_tokens) - 1 if estimated_tokens else 0


def _verdict(
    served: MissEvidence, scale: TokenScale, inputs: MissInputs, decision: Decision, now: float
) -> Verdict:
    comparison, reused = inputs.comparison, served.cached_tokens
    sent_before = scale.tokens(inputs.sent_before)
    lengths: dict[SpanState, int] = {}
    if reused is None:
        lengths["unreported"] = reused = scale.tokens(min(inputs.sent_before, served.covered))
    else:
        lengths["reused"] = reused
    if inputs.fell_short or decision.reason == "skill_off":
        lengths["lost"] = max(0, sent_before - reused)
    if change := comparison.change:
        before_repeats = (comparison.unchanged_tokens + comparison.changed_tokens) * scale.ratio
        lengths["changed"] = max(0, round(sent_before + before_repeats) - sum(lengths.values()))
        room = max(0, scale.total - sum(lengths.values()))
        lengths["repeated"] = min(round(change.repeated_tokens * scale.ratio), room)
        change = structs.replace(change, repeated_tokens=lengths["repeated"])
    spans = spans_of(served, scale, inputs.sent_before, lengths)
    return Verdict(
        request_id=served.request_id,
        at=now,
        reason=decision.reason,
        cause=decision.cause or decision.reason or "",
        lost_tokens=sum(span.tokens for span in spans if span.state in ("lost", "repeated")),
        diagnosis=Diagnosis(
            spans=spans,
            considered=served.considered,
            holder=decision.copy.endpoint if decision.copy else "",
            idle_seconds=round(served.at - decision.copy.last_sent, 3) if decision.copy else None,
            change=change,
            lines_compared=served.lines is not None,
        ),
    )
