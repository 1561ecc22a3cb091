"""Every Redis key and Celery name that two processes must agree on."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from bus.cache import EngineCommand, FinishedRequest, Flush, IndexEvent, TreeReport
from bus.catalog import Catalog
from bus.misses import MissEvidence, Verdict
from bus.model_facts import ModelQuery, ModelReport
from bus.presence import EngineLog, GatewayDemand, GatewayHeartbeat, WorkerHeartbeat
from bus.spending import SpendingReport, StoredSpending
from bus.usage import UsageRecord

T = TypeVar("T")


@dataclass(frozen=True)
class Stream(Generic[T]):
    """A capped Redis stream. Each entry is a batch of messages."""

    key: str
    schema: Any
    max_entries: int
    lifetime_seconds: int | None = None  # after its last entry; None: it is never deleted


@dataclass(frozen=True)
class Heartbeats(Generic[T]):
    """One expiring heartbeat for each living process of a kind."""

    key: str
    schema: type[T]
    lifetime_seconds: float


@dataclass(frozen=True)
class ExpiringValues(Generic[T]):
    """Expiring values, each read by its name."""

    key: str
    schema: type[T]
    lifetime_seconds: float


CATALOG: Stream[Catalog] = Stream("ace:catalog", Catalog, max_entries=1)
INDEX: Stream[IndexEvent] = Stream("ace:index", IndexEvent, max_entries=10_000)
TREES: Stream[TreeReport] = Stream("ace:trees", TreeReport, max_entries=2_000)
COMMANDS: Stream[EngineCommand] = Stream("ace:commands", EngineCommand, max_entries=1_000)
# Flushes have their own stream, since an engine that starts reads them from the beginning.
FLUSHES: Stream[Flush] = Stream("ace:flushes", Flush, max_entries=1_000)
MISS_EVIDENCE: Stream[MissEvidence] = Stream("ace:served", MissEvidence, max_entries=500)
VERDICTS: Stream[Verdict] = Stream("ace:verdicts", Verdict, max_entries=2_000)
USAGE: Stream[UsageRecord] = Stream("ace:usage", UsageRecord, max_entries=100_000)
USAGE_REFUSED: Stream[UsageRecord] = Stream("ace:usage:refused", UsageRecord, max_entries=1_000)
SPENDING: Stream[SpendingReport] = Stream("ace:spending", SpendingReport, max_entries=2_000)
STORED_SPENDING: Stream[StoredSpending] = Stream("ace:spent", StoredSpending, max_entries=1)
MODEL_QUERIES: Stream[ModelQuery] = Stream("ace:model-queries", ModelQuery, max_entries=200)

WORKERS = Heartbeats("ace:workers", WorkerHeartbeat, lifetime_seconds=10)
GATEWAYS = Heartbeats("ace:gateways", GatewayHeartbeat, lifetime_seconds=5)
DEMAND = Heartbeats("ace:demand", GatewayDemand, lifetime_seconds=5)  # small: workers read it often

LOGS = ExpiringValues("ace:logs", EngineLog, lifetime_seconds=3600)  # by `log_name`
MODEL_REPORTS = ExpiringValues("ace:model-reports", ModelReport, lifetime_seconds=60)

STORED_RESPONSES = "ace:responses"  # the prefix of the keys that gateway/store/entries.lua keeps

COUNTS = "ace:counts"  # a hash, for processes that have no /metrics of their own; its fields:
USAGE_SET_ASIDE = "usage_set_aside"
TASKS_IGNORED = "tasks_ignored"

CONTROL_QUEUE = "ace.control"
RESTART_ENGINES_TASK = "workers.restart_engines"  # takes a deployment, and the workers after


def finished_requests(kv_events_id: str) -> Stream[FinishedRequest]:
    """One stream for each engine, so that a worker does not read the whole fleet's requests."""
    return Stream(f"ace:requests:{kv_events_id}", FinishedRequest, 200, lifetime_seconds=300)


def worker_queue(worker: str) -> str:
    return f"ace.worker.{worker}"
