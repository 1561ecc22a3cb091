"""The decision: from what is known of a request and its past, why it missed. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bus.misses import Reason
from fleet.misses.changes import Comparison

LEAST_SHARED_TOKENS = 16  # within a first segment; every chat template shares a few

Fate = Literal["engine_restarted", "evicted", "held"]


class Copy(NamedTuple):
    """An endpoint that was given more of this prompt to keep than the request reused."""

    endpoint: str
    fate: Fate
    last_sent: float


@dataclass(slots=True, kw_only=True)
class Evidence:
    endpoint: str
    cached_tokens: int | None
    obeys_skills: bool  # the engine is one of ours
    covered: int  # segments that the key's skills let it reuse
    segments: int
    sent_before: int  # leading segments that the tenant had sent
    fell_short: bool  # it reused less than those, by more than rounding
    copies: Sequence[Copy]  # the longest first
    comparison: Comparison


class Finding(NamedTuple):
    reason: Reason | None
    cause: str = ""  # where it says more than the reason
    copy: Copy | None = None


def decide(evidence: Evidence) -> Finding:
    change = evidence.comparison.change
    if not (change or _shares_a_prefix(evidence)):
        return Finding("first_seen")
    if _forbidden(evidence):
        return Finding("skill_off")
    if evidence.cached_tokens is None:
        return Finding("unknown")
    if evidence.fell_short:
        return _explain_shortfall(evidence)
    if change:
        return Finding("prompt_changed", change.kind)
    return Finding(None)


def _shares_a_prefix(evidence: Evidence) -> bool:
    return bool(evidence.sent_before) or evidence.comparison.unchanged_tokens >= LEAST_SHARED_TOKENS


def _forbidden(evidence: Evidence) -> bool:
    """Whether text that was sent before lies past what the key's skills cover."""
    covered, cached = evidence.covered, evidence.cached_tokens
    if covered == evidence.segments:
        return False
    if evidence.comparison.change:
        return evidence.sent_before >= covered
    if covered and evidence.sent_before <= covered:
        return False
    # An outside engine may reuse it all the same.
    return evidence.obeys_skills or not cached or evidence.fell_short


def _explain_shortfall(evidence: Evidence) -> Finding:
    if not evidence.copies:
        return Finding("skill_off", "not_kept")
    own = next((each for each in evidence.copies if each.endpoint == evidence.endpoint), None)
    others = [each for each in evidence.copies if each is not own]
    if own and own.fate != "held":
        return Finding(own.fate, copy=own)
    if holder := next((each for each in others if each.fate == "held"), None):
        return Finding("rerouted", copy=holder)
    if own:
        return Finding("engine_mismatch", copy=own)
    lost = min(others, key=lambda each: each.fate != "engine_restarted")
    return Finding("engine_restarted" if lost.fate == "engine_restarted" else "evicted", copy=lost)
