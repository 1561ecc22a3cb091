"""A stored request's diagnosis, unpacked and put into words, for its page and for REST."""

from dataclasses import dataclass

import msgspec

from bus.misses import CandidateScore, Change, Diagnosis, Span
from fleet.access.visibility import EVERYTHING, Visible
from fleet.misses import wording
from fleet.models import RequestRecord


@dataclass(frozen=True)
class Explanation:
    title: str
    explanation: str
    advice: str
    change: Change | None
    spans: list[Span]
    considered: list[CandidateScore]
    why_chosen: str


def explanation_of(record: RequestRecord, visible: Visible = EVERYTHING) -> Explanation | None:
    if record.diagnosis is None:
        return None
    diagnosis, cause = msgspec.convert(record.diagnosis, Diagnosis), record.miss_cause
    considered = diagnosis.considered
    if visible.member:  # the load of endpoints, and when a prefix was last sent, tell of others
        holder = "The engine" if diagnosis.holder == record.endpoint else "Another engine"
        diagnosis = msgspec.structs.replace(diagnosis, holder_replica=holder, idle_seconds=None)
        considered = []
    return Explanation(
        title=wording.TITLES.get(cause, "No miss"),
        explanation=wording.explain(cause, record.lost_tokens, diagnosis),
        advice=wording.advise(cause, diagnosis),
        change=diagnosis.change,
        spans=diagnosis.spans,
        considered=considered,
        why_chosen=wording.why_chosen(diagnosis.considered),
    )
