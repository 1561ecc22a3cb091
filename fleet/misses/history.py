"""The history of what each tenant sent to each endpoint, from which misses are classified.

Hashes differ from tenant to tenant, so one bounded memory serves them all.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, field, structs

from bus.cache import IndexEvent, MarksReport, Restarted
from bus.misses import Diagnosis, MissEvidence, SpanState, Verdict
from fleet.misses.caches import Caches
from fleet.misses.changes import Comparison, LineHistory, compare
from fleet.misses.lru import LruMap
from fleet.misses.reasons import CachedPrefix, Decision, MissInputs, decide
from fleet.misses.spans import spans_of
from fleet.misses.token_scale import TokenScale

MAX_SEGMENTS = 80_000
MAX_PROMPTS = 40_000
LONGEST_TEMPLATE_TOKENS = 128  # of the text that a chat template puts before every prompt
GAP_MATTERS_SECONDS = 86_400  # no engine is likely to hold a prompt that is older


class PromptEnd(NamedTuple):
    """An earlier prompt ended with this segment."""

    tokens: int | None
    continued: bool = False


class History(Struct):
    last_entry: bytes = b""  # the id of the last entry of evidence that it holds
    unknown_before: float = 0.0  # prompts that were sent before then may be missing from it
    first_sent: LruMap[float] = field(default_factory=lambda: LruMap(MAX_SEGMENTS))
    prompt_ends: LruMap[PromptEnd] = field(default_factory=lambda: LruMap(MAX_PROMPTS))
    # The segments that were sent past what a key's skills cover.
    unkept: LruMap[bool] = field(default_factory=lambda: LruMap(MAX_PROMPTS))
    lines: LineHistory = field(default_factory=LineHistory)
    caches: Caches = field(default_factory=Caches)

    def apply(self, fact: IndexEvent) -> None:
        if isinstance(fact, MarksReport):
            self.caches.reported(fact)
        elif isinstance(fact, Restarted):
            self.caches.at(fact.endpoint).restarted(fact.at)

    def add_comparison(self, served: MissEvidence) -> None:
        """A copy that the playground sent with no cache takes room, but is no earlier prompt."""
        self.caches.serving(served)
        self.caches.remember(served, (), served.prompt_tokens or 0, 0)

    def classify(self, served: MissEvidence, now: float) -> Verdict:
        """Classifies a request, then adds it to the history."""
        hashes = memoryview(served.chain.hashes).cast("q").tolist()
        self.caches.serving(served)
        scale = TokenScale(served, lambda segments: self._counted(served, hashes[segments - 1]))
        inputs = self._gather(served, hashes, scale)
        decision = decide(inputs)
        diagnosis = self._diagnosis(served, scale, inputs, decision)
        self._remember(served, hashes, scale, inputs.sent_before)
        return Verdict(
            request_id=served.request_id,
            at=now,
            reason=decision.reason,
            cause=decision.cause or decision.reason or "",
            lost_tokens=sum(s.tokens for s in diagnosis.spans if s.state in ("lost", "repeated")),
            diagnosis=diagnosis,
        )

    def _remember(
        self, served: MissEvidence, hashes: list[int], scale: TokenScale, sent_before: int
    ) -> None:
        self.first_sent.touch(hashes, served.at)
        self.unkept.touch(hashes[served.covered :], True)
        end = self.prompt_ends.get(hashes[-1]) or PromptEnd(None)
        if end.tokens is None:
            self.prompt_ends.update([(hashes[-1], end._replace(tokens=served.prompt_tokens))])
        reused = served.cached_tokens
        if reused is None:
            reused = scale.tokens(min(sent_before, served.covered))
        self.caches.remember(served, hashes, scale.total, min(reused, scale.total))

    def _gather(self, served: MissEvidence, hashes: list[int], scale: TokenScale) -> MissInputs:
        cache, cached = self.caches.at(served.endpoint), served.cached_tokens

        def is_new(segment: int) -> bool:
            first_sent = self.first_sent.get(segment)
            return first_sent is None or first_sent >= served.at

        # The gateway's index also knows of requests that are still running.
        indexed = max(each.held_tokens or 0 for each in served.considered)
        known = max(bisect_left(hashes, True, key=is_new), _segments_in(scale, indexed))
        reached = None if cached is None else cached + cache.rounding_tolerance(cached)
        fell_short = reached is not None and reached <= scale.at_least(known)
        comparison = self._compare(served, hashes, known, scale)
        reused_whole = cached is not None and cached >= scale.total - 1  # engines compute the last
        return MissInputs(
            endpoint=served.endpoint,
            cached_tokens=cached,
            cut_short=served.cut_short,
            reuse_hidden=served.reuse_hidden,
            proven_shared=_reused_own_text(scale, cached or 0),
            obeys_skills=cache.is_ace,
            covered=served.covered,
            segments=len(hashes),
            sent_before=known,
            fell_short=fell_short,
            sent_unkept=bool(known and self.unkept.get(hashes[known - 1])),
            paused=served.paused,
            copies=self._copies(served, hashes[:known], scale, reached or 0) if fell_short else (),
            comparison=comparison._replace(change=None) if reused_whole else comparison,
        )

    def _compare(
        self, served: MissEvidence, hashes: list[int], known: int, scale: TokenScale
    ) -> Comparison:
        matches = self.lines.match(served, hashes, known)
        if known == len(hashes) or self.first_sent.get(hashes[known]):
            return Comparison()  # its lines are known only from a later request
        end = self.prompt_ends.get(hashes[known - 1]) if known else None
        if end and not end.continued:
            # This prompt continues a conversation. Text that its new turns quote is no change.
            self.prompt_ends.update([(hashes[known - 1], end._replace(continued=True))])
            return Comparison()
        return compare(matches, scale.estimates[-1])

    def _copies(
        self, served: MissEvidence, known: list[int], scale: TokenScale, reached: int
    ) -> list[CachedPrefix]:
        found = sorted(self._each_copy(served, known, scale, reached), reverse=True)
        return [copy for _, copy in found]

    def _each_copy(
        self, served: MissEvidence, known: list[int], scale: TokenScale, reached: int
    ) -> Iterator[tuple[int, CachedPrefix]]:
        caches, considered = self.caches, {each.url: each for each in served.considered}
        for url in caches.endpoints.keys() | considered.keys():
            cache, seen, here = caches.at(url), considered.get(url), url == served.endpoint
            prefix = caches.sent_prefix(cache, known)
            depth = len(prefix.hashes) if prefix else 0
            indexed = _segments_in(scale, seen.held_tokens or 0) if seen else 0
            if prefix and scale.at_least(depth) >= reached:
                if here:
                    tokens = scale.tokens(depth)
                    state = caches.state_here(
                        served, prefix, indexed=indexed >= depth, tokens=tokens
                    )
                else:
                    wanted = scale.estimates[depth]
                    state = caches.state_elsewhere(cache, served, prefix, seen, wanted)
                yield depth, CachedPrefix(url, state, prefix.use.at)
            elif scale.at_least(indexed) >= reached:
                yield indexed, CachedPrefix(url, "concurrent" if here else "held", served.at)

    def _counted(self, served: MissEvidence, segment: int) -> int | None:
        """An ACE engine gives no depth for a mark that it evicts before its next report."""
        is_ace, end = self.caches.at(served.endpoint).is_ace, self.prompt_ends.get(segment)
        depth = self.caches.depths.get(segment ^ served.mark_mask) if is_ace else None
        return depth or (end.tokens if end else None)

    def _diagnosis(
        self, served: MissEvidence, scale: TokenScale, inputs: MissInputs, decision: Decision
    ) -> Diagnosis:
        caches, copy, change = self.caches, decision.copy, inputs.comparison.change
        lengths = _span_lengths(served, scale, inputs, decision)
        may_be_unseen = self.unknown_before > max(0, served.at - GAP_MATTERS_SECONDS) and not copy
        return Diagnosis(
            spans=spans_of(served, scale, inputs.sent_before, lengths),
            considered=[
                structs.replace(each, replica=caches.replica_at(each.url))
                for each in served.considered
            ],
            holder=copy.endpoint if copy else "",
            holder_replica=caches.at(copy.endpoint).replica if copy else "",
            inferred=bool(copy and not caches.at(copy.endpoint).exact),
            idle_seconds=round(served.at - copy.last_sent, 3) if copy else None,
            change=change and structs.replace(change, repeated_tokens=lengths["repeated"]),
            lines_compared=served.lines is not None,
            unknown_before=self.unknown_before if may_be_unseen else None,
        )


def _reused_own_text(scale: TokenScale, cached_tokens: int) -> bool:
    """Whether the engine reused text of the prompt, and not only of the chat template."""
    text_tokens = min(scale.estimates[-1], scale.total)
    reused_text = text_tokens - (scale.total - cached_tokens)
    return reused_text >= min(text_tokens * 0.75, LONGEST_TEMPLATE_TOKENS)


def _segments_in(scale: TokenScale, estimated_tokens: int) -> int:
    return bisect_right(scale.estimates, estimated_tokens) - 1 if estimated_tokens else 0


def _span_lengths(
    served: MissEvidence, scale: TokenScale, inputs: MissInputs, decision: Decision
) -> dict[SpanState, int]:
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
    return lengths
