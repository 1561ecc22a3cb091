"""Runs one replica's engine as a child process, whatever its runtime, and notes how it fares."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Sequence
from math import inf
from urllib.parse import urlsplit

from msgspec import structs

from bus.catalog import Placement
from bus.engine import Launch
from bus.presence import EngineStatus, HostedEngine
from bus.runtimes import ACE
from workers.allocation import Phase, Replica
from workers.demand import FleetDemand
from workers.process.children import describe_exit, restart_delay
from workers.process.context import CannotStart, RunContext, WorkerContext
from workers.process.log_tail import LogTail
from workers.runtimes.ace import run_ace_engine
from workers.runtimes.external import run_external_engine

_STABLE_SECONDS = 60.0  # a run this long resets the backoff
_RETRY_FAILED_SECONDS = 60.0  # a wrong model name or a lack of memory needs time to fix
_RETRY_AWAITED_SECONDS = 5.0  # when a request asks for it; doubled after each failure
_RECENT_SECONDS = 10.0  # a request this recent also wakes the replicas that nothing waits for
_LONGEST_DRAIN_SECONDS = 600.0
_LACK_OF_MEMORY = re.compile(r"memory|failed to allocate|unable to allocate", re.IGNORECASE)

log = logging.getLogger(__name__)


class EngineSupervisor:
    """The agent calls `start` whenever `as_replica` wants that and there is room."""

    def __init__(
        self,
        placement: Placement,
        worker: WorkerContext,
        make_launch: Callable[["EngineSupervisor"], Launch],
        on_change: Callable[[], None],
    ) -> None:
        self.placement = placement
        self.phase: Phase = "down"
        self.devices: Sequence[str] = ()
        self.port = 0  # kept across restarts, since the URL names the endpoint
        self.status = EngineStatus()
        self.cannot_start = False  # a start has failed, and none has succeeded since
        self.settled = asyncio.Event()  # set once a start ends in ready, failed or stopping
        self.log_tail = LogTail(
            hidden=worker.secret.program_key(placement.deployment),
            echo=placement.runtime == ACE,  # an ACE engine prints only problems
        )
        self._threads = self._crashes = self._failures = self._window = 0
        self._load_seconds = 0.0
        self._task: asyncio.Task[None] | None = None
        self._must_start = False  # it is new, was restarted or has crashed
        self._is_going_to_sleep = False
        self._beside_sleepers = False  # it started beside engines that could have made room
        self._needs_all_room = False  # it has failed there for lack of memory
        self._awaited_since: float | None = None
        self._started_at = self._ready_at = self._draining_since = self._down_at = -inf
        self._retry_at = self._retry_awaited_at = -inf
        self._context = worker
        self._make_launch = make_launch
        self._on_change = on_change

    def describe(self) -> HostedEngine:
        status = self.status
        if self.phase == "draining":
            status = structs.replace(status, state="stopping", detail="Going to sleep.")
        return HostedEngine(
            name=self.placement.name,
            deployment=self.placement.deployment,
            model=self.placement.model,
            device=",".join(self.devices)
            if self.phase != "down" or status.state == "failed"
            else "",
            status=status,
            runtime=self.placement.runtime,
            threads=0 if self.cannot_start or self.phase == "down" else self._threads,
            crashes=self._crashes,
            cannot_start=self.cannot_start,
            may_start=time.monotonic() >= self._retry_awaited_at,
        )

    def runs(self, wanted: Placement | None) -> bool:
        """Whether this engine's process can serve as `wanted`."""
        return wanted is not None and wanted == structs.replace(
            self.placement,
            role=wanted.role,
            idle_seconds=wanted.idle_seconds,
            needed_bytes=wanted.needed_bytes,
        )

    def as_replica(self, demand: FleetDemand) -> Replica:
        """Its state for `workers.allocation.plan`. Also notes since when it has been awaited."""
        placement, now = self.placement, time.monotonic()
        asked_at = demand.asked_at(placement.deployment)
        is_awaited = self._must_start or demand.is_awaited(placement.name)
        is_awaited &= self.phase == "down" and now >= self._retry_awaited_at
        self._awaited_since = (self._awaited_since or now) if is_awaited else None
        if placement.idle_seconds is None or self.status.state == "failed":
            is_wanted = now >= self._retry_at
        else:
            is_wanted = asked_at > max(self._down_at, now - _RECENT_SECONDS)
        return Replica(
            name=placement.name,
            deployment=placement.deployment,
            phase=self.phase,
            devices=self.devices,
            device_count=placement.program_options.gpus or 1,
            needed_bytes=inf if self._needs_all_room else placement.needed_bytes,
            idle_seconds=placement.idle_seconds,
            load_seconds=self._load_seconds,
            ready_for=now - self._ready_at,
            idle_for=now - max(asked_at, self._ready_at) if demand.is_complete else 0.0,
            is_wanted=self.phase == "down" and (is_awaited or is_wanted),
            awaited_for=now - self._awaited_since if self._awaited_since else None,
        )

    def request_start(self) -> None:
        """Has it start as soon as there is room, for which models that may sleep make way."""
        self.settled.clear()
        self.phase, self._must_start = "down", True
        self._retry_at = self._retry_awaited_at = -inf

    def start(self, devices: Sequence[str], *, beside_sleepers: bool) -> None:
        self.phase, self.devices, self._beside_sleepers = "starting", devices, beside_sleepers
        self._must_start, self._started_at = False, time.monotonic()
        self._task = asyncio.create_task(self._run())

    def stay_down(self, blocked_by: Sequence[str]) -> None:
        """Says why it is not running, unless that is a failure."""
        if self.status.state == "failed" and not self._awaited_since:
            return
        if self._awaited_since or self.placement.idle_seconds is None:
            detail = f"Waiting for {' and '.join(blocked_by) or 'another model'} to make room."
            self._report(EngineStatus(detail=detail))
        else:
            self._report_asleep()

    def go_to_sleep(self, demand: FleetDemand) -> None:
        """First drains it. Its process ends only once no gateway uses it, so no request fails."""
        now = time.monotonic()
        if self.phase == "ready":
            self.phase, self._draining_since = "draining", now
            self._on_change()
        elif self.phase == "draining" and (
            not demand.is_in_use(self.placement.name)
            or now > self._draining_since + _LONGEST_DRAIN_SECONDS
        ):
            self._is_going_to_sleep = True
            self._end_process("Going to sleep.")

    def serve_on(self) -> None:
        if self.phase == "draining":
            self.phase = "ready"
            self._on_change()

    async def stop(self) -> None:
        """Tells gateways first, then lets the engine finish its running requests."""
        self._is_going_to_sleep = False
        if self.phase != "stopping":  # a second cancellation would kill the process
            self._end_process("")
        if self._task:
            await asyncio.wait([self._task])
        self.log_tail.note("Stopped.")

    def _end_process(self, detail: str) -> None:
        self.phase = "stopping"
        self._report(structs.replace(self.status, state="stopping", detail=detail, progress=None))
        if self._task:
            self._task.cancel()

    def _report_asleep(self) -> None:
        detail = "The next request wakes it."
        self._report(EngineStatus(state="asleep", detail=detail, max_model_len=self._window))

    async def _run(self) -> None:
        try:
            code = await self._run_once()
            if self.status.state != "failed" and not self._must_start:
                self._note_crash(code)
        except (CannotStart, OSError) as error:
            self._note_status(EngineStatus(state="failed", detail=str(error)))
        finally:
            if self._is_going_to_sleep:
                self._failures = 0
                self._report_asleep()
            if self._is_going_to_sleep or self.phase != "stopping":
                self.phase, self._down_at, self._is_going_to_sleep = "down", time.monotonic(), False
                self._on_change()

    async def _run_once(self) -> int:
        launch = self._make_launch(self)
        self._threads = launch.threads
        self._report(EngineStatus(detail=f"{self.placement.model} on {launch.device}"))
        env = self._context.permitted_env(self.placement)
        self.log_tail.hide(env)
        run = RunContext(launch, self._context, self.log_tail, self._note_status, env)
        return await (run_ace_engine if self.placement.runtime == ACE else run_external_engine)(run)

    def _note_status(self, status: EngineStatus) -> None:
        now = time.monotonic()
        if status.state == "ready" and self.phase == "starting":
            self.phase, self._ready_at, self._window = "ready", now, status.max_model_len
            self.cannot_start, self._load_seconds = False, now - self._started_at
        elif status.state == "failed":
            lacks_memory = _LACK_OF_MEMORY.search(status.detail)
            if lacks_memory and self._beside_sleepers and not self._needs_all_room:
                self._needs_all_room = self._must_start = True
                self.log_tail.note(f"{status.detail} Trying again once other models sleep.")
                return
            self.cannot_start = True
            self._failures += 1
            pause = _RETRY_AWAITED_SECONDS * 2 ** min(self._failures - 1, 8)
            self._retry_at = now + _RETRY_FAILED_SECONDS
            self._retry_awaited_at = min(now + pause, self._retry_at)
        self._report(status)

    def _note_crash(self, code: int) -> None:
        """An engine that exits unasked is started again, sooner than one that refuses to start."""
        now, was_ready = time.monotonic(), self.phase != "starting"
        self._crashes += 1
        self._failures = self._failures + 1 if now - self._started_at < _STABLE_SECONDS else 1
        self._retry_at = self._retry_awaited_at = now + restart_delay(self._failures)
        self.cannot_start, self._must_start = not was_ready, was_ready
        detail = f"Engine {self.placement.name} {describe_exit(code)}."
        log.warning("%s Starting it again.", detail, extra={"engine": self.placement.name})
        if not was_ready:
            detail += f" {self.log_tail.explain_exit()}"
        self._report(EngineStatus(state="failed", detail=detail))

    def _report(self, status: EngineStatus) -> None:
        if structs.replace(self.status, figures=status.figures) == status:
            self.status = status  # a change in stats alone can wait for the next heartbeat
            return
        if status.state != self.status.state or not self.log_tail.version:
            self.log_tail.note(". ".join(filter(None, (status.state.capitalize(), status.detail))))
        if status.state in ("ready", "failed", "stopping"):
            self.settled.set()
        self.status = status
        self.port = urlsplit(status.url).port or self.port
        self._on_change()
