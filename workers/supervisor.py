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
from workers.models.queries import ReplicaModelReader
from workers.process.backoff import Backoff
from workers.process.children import describe_exit
from workers.process.context import CannotStart, RunContext, WorkerContext
from workers.process.log_tail import LogTail
from workers.runtimes.ace import run_ace_engine
from workers.runtimes.external import run_external_engine

_RECENT_SECONDS = 10.0  # a request this recent also wakes the replicas that nothing waits for
_SIZING_SECONDS = 20.0  # the longest wait for control to say how much memory it needs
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
        self._threads = self._crashes = self._max_model_len = 0
        self._created_at, self._load_seconds = time.monotonic(), 0.0
        self._task: asyncio.Task[None] | None = None
        self._must_start = False  # it is new, was restarted or has crashed
        self._is_going_to_sleep = False
        self._beside_sleepers = False  # it started beside engines that could have made room
        self._needs_all_room = False  # it has failed there for lack of memory
        self._awaited_since: float | None = None
        self._started_at = self._ready_at = self._draining_since = self._down_at = -inf
        self._backoff = Backoff()
        self._model_reader = ReplicaModelReader()
        self._context = worker
        self._make_launch = make_launch
        self._on_change = on_change

    def describe(self) -> HostedEngine:
        status = self.status
        if self.phase == "draining":
            status = structs.replace(status, state="stopping", detail="Going to sleep.")
        shows_device = self.phase != "down" or status.state == "failed"
        return HostedEngine(
            name=self.placement.name,
            deployment=self.placement.deployment,
            model=self.placement.model,
            device=",".join(self.devices) if shows_device else "",
            status=status,
            runtime=self.placement.runtime,
            threads=0 if self.cannot_start or self.phase == "down" else self._threads,
            crashes=self._crashes,
            cannot_start=self.cannot_start,
            may_start=time.monotonic() >= self._backoff.retry_on_request_at,
        )

    def runs(self, wanted: Placement | None) -> bool:
        """Whether this engine's process can serve as `wanted`."""
        return wanted is not None and wanted == structs.replace(
            self.placement,
            role=wanted.role,
            idle_seconds=wanted.idle_seconds,
            needed_bytes=wanted.needed_bytes,
            is_being_sized=wanted.is_being_sized,
        )

    def as_replica(self, demand: FleetDemand) -> Replica:
        """Its state for `workers.allocation.plan`. Also notes since when it has been awaited."""
        placement, now = self.placement, time.monotonic()
        asked_at = demand.asked_at(placement.deployment)
        is_awaited = self._must_start or demand.is_awaited(placement.name)
        is_awaited &= self.phase == "down" and now >= self._backoff.retry_on_request_at
        self._awaited_since = (self._awaited_since or now) if is_awaited else None
        if placement.idle_seconds is None or self.status.state == "failed":
            is_wanted = now >= self._backoff.retry_at
        else:
            is_wanted = asked_at > max(self._down_at, now - _RECENT_SECONDS)
        return Replica(
            name=placement.name,
            deployment=placement.deployment,
            phase=self.phase,
            devices=self.devices,
            device_count=placement.program_options.gpus or 1,
            needed_bytes=inf if self._needs_all_room else placement.needed_bytes,
            awaits_size=placement.is_being_sized and now < self._created_at + _SIZING_SECONDS,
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
        self._backoff = Backoff()

    def start(self, devices: Sequence[str], *, beside_sleepers: bool) -> None:
        self.phase, self.devices, self._beside_sleepers = "starting", devices, beside_sleepers
        self._must_start, self._started_at = False, time.monotonic()
        self._task = asyncio.create_task(self._run())

    def stay_down(self, blocked_by: Sequence[str]) -> None:
        """Says why it is not running, unless that is a failure."""
        if self.status.state == "failed" and not self._awaited_since:
            return
        if self._awaited_since or self.placement.idle_seconds is None:
            detail = f"Waiting for {' and '.join(blocked_by)} to make room."
            self._report(EngineStatus(detail=detail if blocked_by else "Waiting for a device."))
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
        self._report(EngineStatus(state="asleep", detail=detail, max_model_len=self._max_model_len))

    async def _run(self) -> None:
        try:
            code = await self._run_once()
            if self.status.state != "failed" and not self._must_start:
                self._note_crash(code)
        except (CannotStart, OSError) as error:
            self._note_status(EngineStatus(state="failed", detail=str(error)))
        except Exception:
            log.exception("The worker failed to run %s.", self.placement.name)
            self._note_status(EngineStatus(state="failed", detail="The worker's log says why."))
        finally:
            if self._is_going_to_sleep:
                self._backoff = Backoff()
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
        run = RunContext(
            launch, self._context, self.log_tail, self._note_status, env, self._model_reader
        )
        return await (run_ace_engine if self.placement.runtime == ACE else run_external_engine)(run)

    def _note_status(self, status: EngineStatus) -> None:
        now = time.monotonic()
        if status.state == "ready" and self.phase == "starting":
            self.phase, self.cannot_start = "ready", False
            self._ready_at, self._load_seconds = now, now - self._started_at
            self._max_model_len = status.max_model_len
        elif status.state == "failed":
            lacks_memory = _LACK_OF_MEMORY.search(status.detail)
            if lacks_memory and self._beside_sleepers and not self._needs_all_room:
                self._needs_all_room = self._must_start = True
                self.log_tail.note(f"{status.detail} Trying again once other models sleep.")
                return
            self.cannot_start = True
            self._backoff = self._backoff.after_refusal(now)
        self._report(status)

    def _note_crash(self, code: int) -> None:
        """An engine that exits unasked is started again, sooner than one that refuses to start."""
        now, was_ready = time.monotonic(), self.phase != "starting"
        self._crashes += 1
        self._backoff = self._backoff.after_crash(now, now - self._started_at)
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
