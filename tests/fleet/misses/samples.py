"""Usage records and verdicts, as gateways and the observer put them on the bus."""

import time

from bus.misses import CandidateScore, Change, Diagnosis, Span, Verdict
from bus.topics import USAGE, VERDICTS
from bus.usage import UsageRecord
from fleet.usage.store import store_waiting_usage
from tests.fleet.control import OUTSIDE, bus, off_loop

_CONSIDERED = [
    CandidateScore(OUTSIDE, "chosen", 0),
    CandidateScore("http://127.0.0.1:9002", "draining"),
]
EVICTED = {
    "reason": "evicted",
    "cause": "evicted",
    "lost_tokens": 900,
    "diagnosis": Diagnosis(spans=[Span("lost", 0, 1, 900)], considered=_CONSIDERED, holder=OUTSIDE),
}
CLOCK = {
    "reason": "prompt_changed",
    "cause": "time_or_id",
    "diagnosis": Diagnosis(
        spans=[Span("changed", 0, 0, 10), Span("repeated", 0, 0, 900), Span("new", 1, 1, 90)],
        considered=_CONSIDERED,
        change=Change(kind="time_or_id", message=0, start=0, end=40, repeated_tokens=900),
    ),
}


def send_record(request_id, **fields):
    usual = {"at": time.time(), "dev_key": 1, "tenant": "t", "model": "m", "status": 200}
    usual |= {"api": "chat/completions", "prompt_tokens": 1000, "cached_tokens": 0, "ttft_ms": 9.0}
    record = UsageRecord(request_id=request_id, **usual | fields)
    bus(lambda link: link.publish(USAGE, [record]))


def send_verdict(request_id, **fields):
    verdict = Verdict(request_id=request_id, at=time.time(), **EVICTED | fields)
    bus(lambda link: link.publish(VERDICTS, [verdict]))


def log_request(request_id, record, **verdict):
    send_record(request_id, **record)
    send_verdict(request_id, **verdict)
    off_loop(store_waiting_usage)
