"""Workers' heartbeats as Prometheus metrics. A series stands for a worker or one of its engines."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from bus.codec import Reason
from bus.presence import EngineState, HostedEngine, WorkerHeartbeat

_ENGINE = ("worker", "deployment", "engine")

# Help texts, keyed by the field of EngineFigures.
_GAUGES = {
    "running_requests": "Requests in the engine's batch.",
    "waiting_requests": "Requests that wait for room in the engine's batch or cache.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that the engine admitted.",
    "cached_tokens": "Prompt tokens that needed no computing.",
    "generated_tokens": "Tokens of replies.",
    "preemptions": "Times that a running request gave up its room to another.",
    "drafted_tokens": "Tokens that speculation proposed.",
    "accepted_tokens": "Proposed tokens that the model agreed with.",
}
_BY_TIER = {
    "kv_used_tokens": "Tokens that a tier of the KV cache holds.",
    "kv_capacity_tokens": "Tokens that a tier of the KV cache can hold.",
}
_OF_DEVICES = {
    "total_bytes": "The device's memory.",
    "free_bytes": "The part of it that no program holds.",
    "load": "The part of the time, from 0 to 1, in which it worked.",
}

Labelled = list[tuple[list[str], HostedEngine]]


def worker_families(workers: Sequence[WorkerHeartbeat]) -> Iterator[Metric]:
    engines = [
        ([worker.name, engine.deployment, engine.name], engine)
        for worker in workers
        for engine in worker.engines
    ]
    yield from _worker_metrics(workers)
    yield from _device_metrics(workers)
    yield from _process_metrics(engines)
    yield from _stats_metrics(engines)


def _worker_metrics(workers: Sequence[WorkerHeartbeat]) -> Iterator[Metric]:
    engines = GaugeMetricFamily(
        "ace_worker_engines", "The worker's engines in each state.", labels=["worker", "state"]
    )
    ignored = CounterMetricFamily(
        "ace_worker_bus_ignored", "Messages that it did not act on.", labels=["worker", "reason"]
    )
    for worker in workers:
        states = [engine.status.state for engine in worker.engines]
        for state in get_args(EngineState):
            engines.add_metric([worker.name, state], states.count(state))
        for reason in get_args(Reason):  # export 0, or `increase` misses the first count
            ignored.add_metric([worker.name, reason], worker.ignored_messages.get(reason, 0))
    yield from (engines, ignored)


def _device_metrics(workers: Sequence[WorkerHeartbeat]) -> Iterator[Metric]:
    for field, meaning in _OF_DEVICES.items():
        family = GaugeMetricFamily(f"ace_device_{field}", meaning, labels=["worker", "device"])
        for worker in workers:
            for device in worker.device_details:
                if getattr(device, field) is not None:
                    family.add_metric([worker.name, device.name], getattr(device, field))
        yield family


def _process_metrics(engines: Labelled) -> Iterator[Metric]:
    ready = GaugeMetricFamily("ace_engine_ready", "1 while the engine serves.", labels=_ENGINE)
    crashes = CounterMetricFamily(
        "ace_engine_crashes", "Times that the engine's process ended unasked.", labels=_ENGINE
    )
    for labels, engine in engines:
        ready.add_metric(labels, engine.status.state == "ready")
        crashes.add_metric(labels, engine.crashes)
    yield from (ready, crashes)


def _stats_metrics(engines: Labelled) -> Iterator[Metric]:
    """Only ACE engines report stats; other programs have a /metrics of their own."""
    reports = [(labels, each.status.figures) for labels, each in engines if each.status.figures]
    for kind, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for field, meaning in fields.items():
            family = kind(f"ace_engine_{field}", meaning, labels=_ENGINE)
            for labels, figures in reports:
                family.add_metric(labels, getattr(figures, field))
            yield family
    for field, meaning in _BY_TIER.items():
        family = GaugeMetricFamily(f"ace_engine_{field}", meaning, labels=[*_ENGINE, "tier"])
        for labels, figures in reports:
            for tier, tokens in getattr(figures, field).items():
                family.add_metric([*labels, tier], tokens)
        yield family
