"""Keeps one engine running as a child process, whatever its runtime."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from msgspec import structs

from bus.catalog import Placement
from bus.engine import Launch
from bus.presence import EngineStatus, HostedEngine
from bus.runtimes import ACE
from workers.process.children import describe_exit, restart_delay
from workers.process.context import CannotStart, RunContext, WorkerContext
from workers.process.log_tail import LogTail
from workers.runtimes.ace import run_ace_engine
from workers.runtimes.external import run_external_engine

_STABLE_SECONDS = 60.0  # a run this long resets the backoff
_RETRY_FAILED_SECONDS = 60.0  # a wrong model name or a lack of memory needs time to fix

log = logging.getLogger(__name__)


class EngineSupervisor:
    def __init__(
        self,
        placement: Placement,
        devices: Sequence[str],
        worker: WorkerContext,
        make_launch: Callable[["EngineSupervisor"], Launch],
        on_change: Callable[[], None],
    ) -> None:
        self.placement = placement
        self.devices = devices
        self.port = 0  # kept across restarts, since the URL names the endpoint
        self.status = EngineStatus()
        self.cannot_start = False  # a start has failed, and none has succeeded since
        self.settled = asyncio.Event()  # set once a start ends in ready, failed or stopping
        self.log_tail = LogTail(
            hidden=worker.secret.program_key(placement.deployment),
            echo=placement.runtime == ACE,  # an ACE engine prints only problems
        )
        self._threads = self._crashes = 0
        self._context = worker
        self._make_launch = make_launch
        self._on_change = on_change

    def describe(self) -> HostedEngine:
        return HostedEngine(
            name=self.placement.name,
            deployment=self.placement.deployment,
            model=self.placement.model,
            device=",".join(self.devices),
            status=self.status,
            runtime=self.placement.runtime,
            threads=0 if self.cannot_start else self._threads,
            crashes=self._crashes,
        )

    def runs(self, wanted: Placement | None) -> bool:
        """Whether this engine matches `wanted`. A role affects only routing, so it is ignored."""
        return wanted is not None and structs.replace(self.placement, role=wanted.role) == wanted

    def start(self) -> None:
        self.settled.clear()
        self._task = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        """Tells gateways first, then lets the engine finish its running requests."""
        self._report(structs.replace(self.status, state="stopping", detail="", progress=None))
        self._task.cancel()
        await asyncio.wait([self._task])
        self.log_tail.note("Stopped.")

    async def _keep_running(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                code = await self._run_once()
            except (CannotStart, OSError) as error:
                self._report(EngineStatus(state="failed", detail=str(error)))
            if self.status.state == "failed":
                await asyncio.sleep(_RETRY_FAILED_SECONDS)
                continue
            self._report_exit(code)
            failures = failures + 1 if time.monotonic() - began < _STABLE_SECONDS else 1
            await asyncio.sleep(restart_delay(failures))

    async def _run_once(self) -> int:
        launch = self._make_launch(self)
        self._threads = launch.threads
        self._report(EngineStatus(detail=f"{self.placement.model} on {launch.device}"))
        run = RunContext(launch, self._context, self.log_tail, self._report)
        return await (run_ace_engine if self.placement.runtime == ACE else run_external_engine)(run)

    def _report_exit(self, code: int) -> None:
        self._crashes += 1
        detail = f"Engine {self.placement.name} {describe_exit(code)}."
        log.warning("%s Starting it again.", detail, extra={"engine": self.placement.name})
        if self.status.state != "ready":
            detail += f" {self.log_tail.explain_exit()}"
        self._report(EngineStatus(state="failed", detail=detail))

    def _report(self, status: EngineStatus) -> None:
        if structs.replace(self.status, figures=status.figures) == status:
            self.status = status  # a change in stats alone can wait for the next heartbeat
            return
        if status.state != self.status.state or not self.log_tail.version:
            self.log_tail.note(". ".join(filter(None, (status.state.capitalize(), status.detail))))
        if status.state == "ready":
            self.cannot_start = False
        elif status.state == "failed" and self.status.state not in ("ready", "stopping"):
            self.cannot_start = True
        if status.state in ("ready", "failed", "stopping"):
            self.settled.set()
        self.status = status
        self.port = urlsplit(status.url).port or self.port
        self._on_change()
