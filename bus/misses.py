"""What a gateway tells the observer of a served prompt, and the observer's verdict on it."""

from typing import Literal

from msgspec import Struct

from bus.cache import Chain

Reason = Literal[
    "skill_off",
    "unknown",
    "engine_restarted",
    "flushed",
    "paused",
    "evicted",
    "rerouted",
    "engine_mismatch",
    "prompt_changed",
    "first_seen",
]
CandidateStatus = Literal["chosen", "weighed", "failed", "down", "draining", "standby", "skipped"]
ChangeKind = Literal["time_or_id", "tools_reordered", "tools_changed", "history_trimmed", "edited"]
SpanState = Literal["reused", "unreported", "lost", "changed", "repeated", "new"]


class CandidateScore(Struct, array_like=True, gc=False):
    """An endpoint of the alias, as routing saw it. One that was not scored has no figures."""

    url: str
    standing: CandidateStatus
    held_tokens: int | None = None
    in_flight: int | None = None
    queued_tokens: int | None = None
    cost: int | None = None
    replica: str = ""  # the observer fills it in


class Line(Struct, array_like=True, omit_defaults=True, gc=False):
    """A line of a message, a piece of a long line, or one tool's schema. Never its text."""

    hash: int  # keyed, and of this line alone: it is the same wherever the line stands
    message: int  # or TOOLS
    start: int  # in characters; for a tool, its place in the list
    length: int
    size: int  # in bytes, by which tokens are estimated
    volatile: bool  # it seems to hold a time or an id. Only then are the next three set
    values_hash: int = 0  # of those times and ids
    frame_hash: int = 0  # of the text around them
    size_after: int = 0  # the bytes after the last of them


class MissEvidence(Struct, array_like=True, gc=False):
    """A request that an engine began to answer. Tokens are estimates, but for the two counts."""

    request_id: str
    at: float
    ended_at: float
    endpoint: str
    chain: Chain  # the whole prompt, whatever the key's skills
    mark_mask: int  # XOR turns the chain's hashes into the marks that the engine was sent
    places: list[tuple[int, int | None]]  # where each segment ends, as in a Mark
    covered: int  # segments that the key's skills let an engine reuse
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    capacity_tokens: int | None
    refused_at: float | None  # nothing listened there then, and no Restarted says so yet
    considered: list[CandidateScore]
    lines: list[Line] | None = None  # of the unmatched tail; None if there was no time for it
    arguments: int = 0  # a keyed hash of the template arguments, which stand before every line
    paused: bool = False  # the queue gave this conversation's room away after its last turn
    replica: str = ""  # the endpoint's name, if it is a hosted engine
    engine: str = ""  # the endpoint's dialect
    cut_short: bool = False  # the reply ended early, and engines send their counts last
    tenant_marked: bool = False  # the engine got the prompt behind its tenant's mark
    reuse_hidden: bool = False  # to keep tenants apart, reuse was turned off or not reported
    destination: str = ""
    protected: int = 0  # leading segments that an ACE engine protects once they recur


class Change(Struct, frozen=True, kw_only=True):
    """Where a prompt differs from an earlier one, when the text after that repeats."""

    kind: ChangeKind
    message: int  # or TOOLS
    start: int  # as in a Line
    end: int
    repeated_tokens: int


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A part of the prompt. `lost` was sent before; `repeated` was too, but follows a change."""

    state: SpanState
    message: int  # the first and the last that it touches
    last_message: int
    tokens: int


class Diagnosis(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The details of a miss. It is stored as JSON, so add fields but never rename them."""

    spans: list[Span]
    considered: list[CandidateScore]
    holder: str = ""  # the endpoint that lost the prefix, or holds it still
    holder_replica: str = ""
    inferred: bool = False  # the holder does not report what it drops
    idle_seconds: float | None = None  # since the prefix was last sent there
    change: Change | None = None
    lines_compared: bool = True
    unknown_before: float | None = None  # prompts that were sent before then may have gone unseen


class Verdict(Struct, frozen=True, kw_only=True):
    request_id: str
    at: float  # when it was reached
    reason: Reason | None
    cause: str  # the reason, or a finer one
    lost_tokens: int
    diagnosis: Diagnosis
