"""Remembers what each tenant sent and where, and from that gathers the evidence on a request.

Hashes differ from tenant to tenant, so one bounded memory serves them all.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from bus.cache import IndexEvent, MarksReport, Restarted
from bus.misses import Diagnosis, MissEvidence, SpanState, Verdict
from fleet.misses.caches import Cache, Ledgers
from fleet.misses.changes import Comparison, LineMemory, compare
from fleet.misses.reasons import Copy, Evidence, Finding, decide
from fleet.misses.recent import Recent
from fleet.misses.ruler import Ruler
from fleet.misses.spans import spans_of

SEGMENTS_REMEMBERED = 80_000
PROMPTS_REMEMBERED = 40_000
MAX_ENDPOINTS = 1_024


class Ending(NamedTuple):
    """An earlier prompt ended with this segment."""

    tokens: int | None
    continued: bool = False


class History:
    def __init__(self) -> None:
        self._first_sent: Recent[float] = Recent(SEGMENTS_REMEMBERED)
        self._endings: Recent[Ending] = Recent(PROMPTS_REMEMBERED)
        self._lines = LineMemory()
        self._ledgers = Ledgers()
        self._caches: dict[str, Cache] = {}

    def cache(self, url: str) -> Cache:
        if url not in self._caches:
            if len(self._caches) >= MAX_ENDPOINTS:
                del self._caches[next(iter(self._caches))]
            self._caches[url] = Cache(url, self._ledgers)
        return self._caches[url]

    def hear(self, fact: IndexEvent) -> None:
        if isinstance(fact, MarksReport):
            self.cache(fact.endpoint).reported(fact)
        elif isinstance(fact, Restarted):
            self.cache(fact.endpoint).restarted(fact.at)

    def judge(self, served: MissEvidence, now: float) -> Verdict:
        """Also adds the request to the past of those that follow."""
        hashes = memoryview(served.chain.hashes).cast("q").tolist()
        cache = self.cache(served.endpoint)
        cache.restarted(served.refused_at or 0.0)
        ruler = Ruler(served, lambda segments: self._counted(served, hashes[segments - 1]))
        evidence = self._gather(served, hashes, ruler)
        verdict = _verdict(served, ruler, evidence, decide(evidence), now)

        self._first_sent.keep(hashes, served.at)
        if self._endings.get(hashes[-1]) is None:
            self._endings.update([(hashes[-1], Ending(served.prompt_tokens))])
        reused = served.cached_tokens
        if reused is None:
            reused = ruler.tokens(min(evidence.sent_before, served.covered))
        cache.remember(served, hashes, ruler.total, min(reused, ruler.total))
        return verdict

    def _gather(self, served: MissEvidence, hashes: list[int], ruler: Ruler) -> Evidence:
        cache, cached = self.cache(served.endpoint), served.cached_tokens

        def is_new(segment: int) -> bool:
            first_sent = self._first_sent.get(segment)
            return first_sent is None or first_sent >= served.at

        # The gateway's index also knows of requests that are still running.
        indexed = max(each.held_tokens or 0 for each in served.considered)
        known = max(bisect_left(hashes, True, key=is_new), _segments_in(ruler, indexed))
        reached = None if cached is None else cached + cache.slack(cached)
        fell_short = reached is not None and reached <= ruler.at_least(known)
        return Evidence(
            endpoint=served.endpoint,
            cached_tokens=cached,
            obeys_skills=cache.exact,
            covered=served.covered,
            segments=len(hashes),
            sent_before=known,
            fell_short=fell_short,
            copies=self._copies(served, hashes[:known], ruler, reached or 0) if fell_short else (),
            comparison=self._compare(served, hashes, known),
        )

    def _compare(self, served: MissEvidence, hashes: list[int], known: int) -> Comparison:
        sightings = self._lines.sight(served, hashes, known)
        if known == len(hashes) or self._first_sent.get(hashes[known]):
            return Comparison()  # if its lines are known, that is from a request that overtook it
        ending = self._endings.get(hashes[known - 1]) if known else None
        if ending and not ending.continued:
            # A conversation goes on. Whatever its new turns quote, nothing has changed.
            self._endings.update([(hashes[known - 1], ending._replace(continued=True))])
            return Comparison()
        return compare(sightings) if sightings else Comparison()

    def _copies(
        self, served: MissEvidence, known: list[int], ruler: Ruler, reached: int
    ) -> list[Copy]:
        found = sorted(self._each_copy(served, known, ruler, reached), reverse=True)
        return [copy for _, copy in found]

    def _each_copy(
        self, served: MissEvidence, known: list[int], ruler: Ruler, reached: int
    ) -> Iterator[tuple[int, Copy]]:
        considered = {each.url: each for each in served.considered}
        for url in self._caches.keys() | considered.keys():
            cache, seen = self.cache(url), considered.get(url)
            depth, visit = cache.last_visit(known)
            indexed = _segments_in(ruler, seen.held_tokens or 0) if seen else 0
            if visit and ruler.at_least(depth) >= reached:
                if url == served.endpoint:
                    fate = cache.own_fate(
                        served,
                        known[:depth],
                        visit,
                        indexed=indexed >= depth,
                        tokens=ruler.tokens(depth),
                    )
                else:
                    fate = cache.fate_elsewhere(served, visit, seen, ruler.estimates[depth])
                yield depth, Copy(url, fate, visit.at)
            elif ruler.at_least(indexed) >= reached:
                yield indexed, Copy(url, "held", served.at)

    def _counted(self, served: MissEvidence, segment: int) -> int | None:
        if self.cache(served.endpoint).exact:
            return self._ledgers.depths.get(segment ^ served.mark_mask)
        ending = self._endings.get(segment)
        return ending.tokens if ending else None


def _segments_in(ruler: Ruler, estimated_tokens: int) -> int:
    return bisect_right(ruler.estimates, estimated_tokens) - 1 if estimated_tokens else 0


def _verdict(
    served: MissEvidence, ruler: Ruler, evidence: Evidence, finding: Finding, now: float
) -> Verdict:
    comparison, reused = evidence.comparison, served.cached_tokens
    sent_before = ruler.tokens(evidence.sent_before)
    stretches: dict[SpanState, int] = {}
    if reused is None:
        stretches["unreported"] = reused = ruler.tokens(min(evidence.sent_before, served.covered))
    else:
        stretches["reused"] = reused
    if evidence.fell_short or finding.reason == "skill_off":
        stretches["lost"] = max(0, sent_before - reused)
    if change := comparison.change:
        before_repeats = (comparison.unchanged_tokens + comparison.changed_tokens) * ruler.scale
        stretches["changed"] = max(0, round(sent_before + before_repeats) - sum(stretches.values()))
        room = max(0, ruler.total - sum(stretches.values()))
        stretches["repeated"] = min(round(change.repeated_tokens * ruler.scale), room)
        change = structs.replace(change, repeated_tokens=stretches["repeated"])
    spans = spans_of(served, ruler, evidence.sent_before, stretches)
    return Verdict(
        request_id=served.request_id,
        at=now,
        reason=finding.reason,
        cause=finding.cause or finding.reason or "",
        lost_tokens=sum(span.tokens for span in spans if span.state in ("lost", "repeated")),
        diagnosis=Diagnosis(
            spans=spans,
            considered=served.considered,
            holder=finding.copy.endpoint if finding.copy else "",
            idle_seconds=round(served.at - finding.copy.last_sent, 3) if finding.copy else None,
            change=change,
            lines_compared=served.lines is not None,
        ),
    )
