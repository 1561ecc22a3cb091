"""The sums in a rollup. Every field is additive, over time and over members."""

from dataclasses import dataclass, field, fields
from typing import Any

from bus.usage import HUNG_UP
from fleet.models import RequestRecord
from fleet.usage.histogram import Histograms, LatencyKind, cell_of


@dataclass(slots=True)
class Totals:
    requests: int = 0
    failed: int = 0
    hits: int = 0  # requests that reused at least half of their prompt
    misses: int = 0
    unreported: int = 0  # served, by an engine that did not say what it reused
    prompt_tokens: int = 0
    reported_tokens: int = 0  # the prompts of hits and misses
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost: int = 0  # this and `saved` are in the units of `bus.money`
    saved: int = 0
    prefill_saved_ms: float = 0.0
    tree_samples: int = 0  # counted for the whole fleet only
    shared_tokens: int = 0  # summed over those samples
    times: Histograms = field(default_factory=Histograms)

    def count(self, record: RequestRecord, prefill_ms_per_token: float) -> None:
        self.requests += record.count
        self.failed += record.count * (record.status >= 400 and record.status != HUNG_UP)
        self.prompt_tokens += record.prompt_tokens or 0
        self.completion_tokens += record.completion_tokens or 0
        self.cost += record.cost or 0
        self.saved += record.saved
        if record.cached_tokens is None or not record.prompt_tokens:
            self.unreported += record.status == 200 and record.endpoint != ""
            return
        cached = min(record.cached_tokens, record.prompt_tokens)
        is_hit = 2 * cached >= record.prompt_tokens
        self.hits += is_hit
        self.misses += not is_hit
        self.reported_tokens += record.prompt_tokens
        self.cached_tokens += cached
        self.prefill_saved_ms += cached * prefill_ms_per_token
        if record.ttft_ms is not None:
            self.times.cells[cell_of(_latency_kind(record, is_hit), record.ttft_ms)] += 1

    def add(self, other: "Totals") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.times.cells += other.times.cells

    def add_row(self, row: dict[str, Any]) -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + row[name])
        self.times.add_packed(row["times"])

    def as_row(self) -> tuple[Any, ...]:
        """In the order of COLUMNS."""
        return *(getattr(self, name) for name in _SUMS), self.times.packed()


COLUMNS = tuple(each.name for each in fields(Totals))
_SUMS = tuple(name for name in COLUMNS if name != "times")


def tokens_waited_for(record: RequestRecord) -> int:
    """The reply's tokens, after the first, that were written before its first byte was sent."""
    return 0 if record.stream else max(0, (record.completion_tokens or 0) - 1)


def _latency_kind(record: RequestRecord, is_hit: bool) -> LatencyKind:
    if tokens_waited_for(record):
        return LatencyKind.WHOLE_HIT if is_hit else LatencyKind.WHOLE_MISS
    return LatencyKind.HIT if is_hit else LatencyKind.MISS
