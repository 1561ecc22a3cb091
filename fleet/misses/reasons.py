"""The pure function that decides why a request missed the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from bus.misses import Reason
from fleet.misses.changes import Comparison

MIN_SHARED_TOKENS = 16  # within a first segment; every chat template shares a few

Loss = Literal["engine_restarted", "flushed", "evicted"]
PrefixState = Literal[Loss, "held"]


class CachedPrefix(NamedTuple):
    """An endpoint that once cached a longer prefix of the prompt than the request reused."""

    endpoint: str
    state: PrefixState
    last_sent: float


@dataclass(slots=True, kw_only=True)
class MissInputs:
    endpoint: str
    cached_tokens: int | None
    obeys_skills: bool  # true for an ACE engine
    covered: int  # segments that the key's skills let it reuse
    segments: int
    sent_before: int  # leading segments that the tenant had sent
    fell_short: bool  # fewer than `sent_before` were reused, beyond rounding
    paused: bool = False  # the queue gave the conversation's room away after its last turn
    copies: Sequence[CachedPrefix]  # the longest first
    comparison: Comparison


class Decision(NamedTuple):
    reason: Reason | None
    cause: str = ""  # more specific than the reason, if known
    copy: CachedPrefix | None = None


def decide(inputs: MissInputs) -> Decision:
    change = inputs.comparison.change
    if not (change or _shares_a_prefix(inputs)):
        return Decision("first_seen")
    if _blocked_by_skills(inputs):
        return Decision("skill_off")
    if inputs.cached_tokens is None:
        return Decision("unknown")
    if inputs.fell_short:
        return _explain_shortfall(inputs)
    if change:
        return Decision("prompt_changed", change.kind)
    return Decision(None)


def _shares_a_prefix(inputs: MissInputs) -> bool:
    return bool(inputs.sent_before) or inputs.comparison.unchanged_tokens >= MIN_SHARED_TOKENS


def _blocked_by_skills(inputs: MissInputs) -> bool:
    """Whether text that was sent before lies past what the key's skills cover."""
    covered, cached = inputs.covered, inputs.cached_tokens
    if covered == inputs.segments:
        return False
    if inputs.comparison.change:
        return inputs.sent_before >= covered
    if covered and inputs.sent_before <= covered:
        return False
    # An outside engine may reuse the prefix in spite of the skills.
    return inputs.obeys_skills or not cached or inputs.fell_short


def _explain_shortfall(inputs: MissInputs) -> Decision:
    if not inputs.copies:
        return Decision("skill_off", "not_kept")
    own = next((each for each in inputs.copies if each.endpoint == inputs.endpoint), None)
    others = [each for each in inputs.copies if each is not own]
    if own and own.state != "held":
        return _explain_loss(own, inputs)
    if holder := next((each for each in others if each.state == "held"), None):
        return Decision("rerouted", copy=holder)
    if own:
        # An outside engine's evictions are only inferred, so the queue's word counts for more.
        paused = inputs.paused and not inputs.obeys_skills
        return Decision("paused" if paused else "engine_mismatch", copy=own)
    return _explain_loss(min(others, key=lambda each: get_args(Loss).index(each.state)), inputs)


def _explain_loss(copy: CachedPrefix, inputs: MissInputs) -> Decision:
    if copy.state in ("engine_restarted", "flushed"):
        return Decision(copy.state, copy=copy)
    return Decision("paused" if inputs.paused else "evicted", copy=copy)
