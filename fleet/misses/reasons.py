"""The pure function that decides why a request missed the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from bus.misses import Reason
from fleet.misses.changes import Comparison

MIN_SHARED_TOKENS = 16  # within a first segment; every chat template shares a few

Loss = Literal["engine_restarted", "flushed", "evicted"]
# concurrent: the request that brought it had not ended. tenant_mark: only one of the two had it.
PrefixState = Literal[Loss, "held", "concurrent", "tenant_mark"]


class CachedPrefix(NamedTuple):
    """An endpoint that once cached a longer prefix of the prompt than the request reused."""

    endpoint: str
    state: PrefixState
    last_sent: float


@dataclass(slots=True, kw_only=True)
class MissInputs:
    endpoint: str
    cached_tokens: int | None
    cut_short: bool  # the reply ended before the engine's counts
    reuse_hidden: bool  # to keep tenants apart
    proven_shared: bool  # the engine reused more than a chat template could explain
    obeys_skills: bool  # true for an ACE engine
    covered: int  # segments that the key's skills let it reuse
    segments: int
    sent_before: int  # leading segments that the tenant had sent
    fell_short: bool  # fewer than `sent_before` were reused, beyond rounding
    sent_unkept: bool  # the last of `sent_before` was sent under skills that did not keep it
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
    if inputs.reuse_hidden:
        return Decision("unknown", "isolated")
    if inputs.cached_tokens is None:
        return Decision("unknown", "cut_short" if inputs.cut_short else "")
    if inputs.fell_short:
        return _explain_shortfall(inputs)
    if change:
        return Decision("prompt_changed", change.kind)
    return Decision(None)


def _shares_a_prefix(inputs: MissInputs) -> bool:
    comparison = inputs.comparison
    in_lines = comparison.same_opening or comparison.unchanged_tokens >= MIN_SHARED_TOKENS
    return bool(inputs.sent_before) or in_lines or inputs.proven_shared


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
    if not inputs.copies and inputs.sent_unkept:
        return Decision("skill_off", "not_kept")
    if not inputs.copies:
        return Decision("unknown", "forgotten")
    own = next((each for each in inputs.copies if each.endpoint == inputs.endpoint), None)
    others = [each for each in inputs.copies if each is not own]
    if own and own.state in get_args(Loss):
        return _explain_loss(own, inputs)
    if holder := next((each for each in others if each.state == "held"), None):
        return Decision("rerouted", copy=holder)
    if own and own.state != "held":
        return Decision("engine_mismatch", own.state, own)
    if own:
        # An outside engine's evictions are only inferred, so the queue's word counts for more.
        paused = inputs.paused and not inputs.obeys_skills
        return Decision("paused" if paused else "engine_mismatch", copy=own)
    return _explain_loss(min(others, key=lambda each: get_args(Loss).index(each.state)), inputs)


def _explain_loss(copy: CachedPrefix, inputs: MissInputs) -> Decision:
    if copy.state in ("engine_restarted", "flushed"):
        return Decision(copy.state, copy=copy)
    return Decision("paused" if inputs.paused else "evicted", copy=copy)
