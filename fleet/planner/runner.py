"""Runs the plans that wait, and stores their progress. The queue is the table itself."""

import threading
import time
from datetime import timedelta
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from fleet.models import Plan
from fleet.planner.sweep import Point, SweepJob, SweepProgress, run_sweep
from gateway.simulator import Setup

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
            _save(plan, status=Plan.Status.RUNNING, progress=0, points=[])
        return plan


def _run(plan: Plan) -> None:
    setups = tuple(
        Setup(size, engines, plan.policy, plan.routing)
        for engines in plan.engine_counts
        for size in plan.cache_sizes
    )
    points: list[dict[str, Any]] = []
    started = saved = time.monotonic()
    with run_sweep(SweepJob(plan.block_tokens, setups), bytes(plan.trace)) as messages:
        for message in messages:
            now = time.monotonic()
            if stopping.is_set():
                _save(plan, status=Plan.Status.QUEUED, progress=0, points=[])
                return
            if now - started > MAX_SECONDS:
                _fail(plan, points, "It ran for an hour. Try fewer sizes, or a part of the trace.")
                return
            if isinstance(message, Point):
                points.append(msgspec.structs.asdict(message))
            elif isinstance(message, SweepProgress) and now - saved >= _SAVE_SECONDS:
                saved = now
                if not _save(plan, progress=message.share, points=points):
                    return
    if len(points) == len(setups):
        _save(plan, status=Plan.Status.DONE, progress=1, points=points, trace=b"")
    else:
        _fail(
            plan, points, "The simulator ended early, perhaps out of memory. Try a shorter trace."
        )


def _fail(plan: Plan, points: list[dict[str, Any]], detail: str) -> None:
    _save(plan, status=Plan.Status.FAILED, detail=detail, points=points, trace=b"")


def _save(plan: Plan, **fields: object) -> bool:
    """Returns False if the plan was deleted, which is how it is cancelled."""
    return bool(Plan.objects.filter(pk=plan.pk).update(heard_at=timezone.now(), **fields))
