"""Runs the plans that wait, and stores their progress. The queue is the table itself."""

import threading
import time
from datetime import timedelta

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from msgspec.structs import asdict

from fleet.models import Plan
from fleet.planner.scenarios import Scenario
from fleet.planner.sweep import Done, Point, SweepJob, SweepProgress, TodayReplayed, run_sweep
from fleet.planner.today import Today
from gateway.simulator import Setup
from gateway.simulator.batching_engine import H100

MAX_SECONDS = 3600
_SAVE_SECONDS = 0.5
_ABANDONED = timedelta(minutes=2)  # without a heartbeat, a running plan's process has died

stopping = threading.Event()
_running = threading.Lock()


def run_waiting_plans() -> None:
    """Runs queued plans one at a time, so that Celery's other threads can store usage."""
    if not _running.acquire(blocking=False):
        return
    try:
        while not stopping.is_set() and (plan := _claim()):
            _run(plan)
    finally:
        _running.release()


def _claim() -> Plan | None:
    lately = timezone.now() - _ABANDONED, timezone.now() + _ABANDONED  # clocks can be set back
    abandoned = Q(status=Plan.Status.RUNNING) & ~Q(heard_at__range=lately)
    waiting = Plan.objects.filter(Q(status=Plan.Status.QUEUED) | abandoned).order_by("id")
    if not waiting.exists():  # the usual case takes no lock
        return None
    with transaction.atomic():
        if plan := waiting.select_for_update().first():
            _save(plan, status=Plan.Status.RUNNING, progress=0, points=[], scenarios=[])
        return plan


def _job(plan: Plan) -> SweepJob:
    today = msgspec.convert(plan.today, Today | None)
    ace_engines = bool(today and today.ace_engines)
    return SweepJob(
        plan.block_tokens,
        tuple(
            Setup(size, engines, plan.policy, plan.routing, ace_engines=ace_engines)
            for engines in plan.engine_counts
            for size in plan.cache_sizes
        ),
        today=today.setup() if today else None,
        today_requests=today.requests if today else 0,
        ttft_limit_seconds=plan.ttft_limit_seconds,
        slowness=(today and today.slowness) or H100,
    )


def _run(plan: Plan) -> None:
    plan.points, scenarios = [], {}
    started = saved = time.monotonic()
    with run_sweep(_job(plan), bytes(plan.trace)) as messages:
        for message in messages:
            now = time.monotonic()
            if stopping.is_set():
                _save(plan, status=Plan.Status.QUEUED, progress=0, points=[], scenarios=[])
                return
            if now - started > MAX_SECONDS:
                _fail(plan, "It ran for an hour. Try fewer sizes, or a part of the trace.")
                return
            match message:
                case Point():
                    plan.points.append(asdict(message))
                case Scenario():
                    scenarios[message.change] = asdict(message)
                    plan.scenarios = list(scenarios.values())
                case TodayReplayed():
                    plan.today_hit_rate = message.hit_rate
                case SweepProgress() if now - saved >= _SAVE_SECONDS:
                    saved = now
                    if not _save_results(plan, progress=message.share):
                        return
                case Done():
                    _save_results(plan, status=Plan.Status.DONE, progress=1, trace=b"")
                    return
    _fail(plan, "The simulator ended early, perhaps out of memory. Try a shorter trace.")


def _fail(plan: Plan, detail: str) -> None:
    _save_results(plan, status=Plan.Status.FAILED, detail=detail, trace=b"")


def _save_results(plan: Plan, **fields: object) -> bool:
    results = {name: getattr(plan, name) for name in ("points", "scenarios", "today_hit_rate")}
    return _save(plan, **results, **fields)


def _save(plan: Plan, **fields: object) -> bool:
    """Returns False if the plan was deleted, which is how it is cancelled."""
    return bool(Plan.objects.filter(pk=plan.pk).update(heard_at=timezone.now(), **fields))
