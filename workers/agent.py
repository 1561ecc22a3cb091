"""Reconciles a worker's engines with the catalog, and reports them in heartbeats."""

import asyncio
import socket
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil

from bus import codec
from bus.catalog import Catalog, Placement
from bus.engine import Launch
from bus.link import BusError, Link
from bus.presence import EngineLog, WorkerHeartbeat
from bus.runtimes import ACE
from bus.secret import Secret
from bus.topics import CATALOG, LOGS, WORKERS
from workers.allocation import plan
from workers.demand import FleetDemand
from workers.machine.devices import Devices, count_cores
from workers.machine.kv_folders import KvFolders, has_disk_tier
from workers.machine.ports import authority
from workers.machine.unique_name import report_duplicate_name
from workers.models.queries import answer_model_queries
from workers.process.children import Children
from workers.process.context import CannotStart, WorkerContext
from workers.settings import WorkerSettings
from workers.supervisor import EngineSupervisor

_HEARTBEAT_SECONDS = 1.0
_ALLOCATE_SECONDS = 0.2
_READ_SECONDS = 1.0  # of the devices, which are also read whenever an engine starts or ends
_RESEND_LOG_SECONDS = 30.0  # an unchanged log is sent again, in case Redis has lost it


class WorkerAgent:
    def __init__(self, settings: WorkerSettings, link: Link, secret: Secret) -> None:
        self.catalog: Catalog | None = None
        self._settings = settings
        self._name = settings.name
        self._kv_folders = KvFolders(settings.data_dir, settings.name, secret)
        self._link = link
        self._devices = Devices(settings.device)
        self._cores = count_cores()
        self._runtimes = (*([ACE] if find_spec("torch") else []), *settings.executables)
        self._context = WorkerContext(
            Children(), link, secret, settings.executables, self._devices, settings.allow_extra_args
        )
        self._demand = FleetDemand(link)
        self._engines: dict[str, EngineSupervisor] = {}
        self._logs_sent: dict[EngineSupervisor, tuple[int, float]] = {}  # log version, time sent
        self._changed = asyncio.Event()
        self._changing = asyncio.Lock()
        self._restarting: set[str] = set()

    async def run(self, until: asyncio.Event) -> None:
        async with self._context.children, asyncio.TaskGroup() as tasks:
            loops = (self._follow_catalog, self._announce, self._follow_demand)
            jobs = [tasks.create_task(loop()) for loop in loops]
            jobs.append(tasks.create_task(report_duplicate_name(self._link, self.heartbeat)))
            queries = answer_model_queries(self._link, self._name, self._context.secret)
            jobs.append(tasks.create_task(queries))
            await until.wait()
            await self._changing.acquire()  # never released, so that no engine starts after this
            await self._reconcile({})
            for job in jobs:
                job.cancel()
        with suppress(BusError):
            await self._link.withdraw(WORKERS, self._name)

    async def restart(self, deployment: str) -> bool:
        """Restarts a deployment's replicas in turn. Returns True if the next worker may begin."""
        if deployment in self._restarting:
            return False
        self._restarting.add(deployment)
        try:
            for engine in list(self._engines.values()):
                if engine.placement.deployment == deployment and not await self._restart(engine):
                    return False
            return True
        finally:
            self._restarting.remove(deployment)

    async def _restart(self, engine: EngineSupervisor) -> bool:
        """Returns False if the engine was ready before the restart, and is not after it."""
        async with self._changing:
            if engine not in self._engines.values():
                return True
            was_ready = engine.status.state == "ready"
            await engine.stop()
            engine.request_start()
        if was_ready:
            await engine.settled.wait()
        return not was_ready or engine.status.state == "ready"

    async def _follow_catalog(self) -> None:
        async for catalogs in self._link.follow(CATALOG, replay=True):
            is_first, self.catalog = self.catalog is None, catalogs[-1]
            mine = [each for each in self.catalog.placements if each.worker == self._name]
            async with self._changing:
                await self._reconcile({each.name: each for each in mine}, is_first)
                await asyncio.to_thread(self._kv_folders.keep_only, mine)

    async def _reconcile(self, wanted: dict[str, Placement], is_first: bool = False) -> None:
        """Stops stale engines before starting new ones, so that their memory is free.

        When the worker has just started, models that may sleep displace none: of those that do
        not fit together, each would be loaded only to make way for the next.
        """
        stale = [name for name, each in self._engines.items() if not each.runs(wanted.get(name))]
        await asyncio.gather(*(self._engines[name].stop() for name in stale))
        for engine in [self._engines.pop(name) for name in stale]:
            with suppress(BusError):
                await self._send_log(engine)
            self._logs_sent.pop(engine, None)
        for name, placement in sorted(wanted.items()):
            if name in self._engines:
                self._engines[name].placement = placement
                continue
            engine = EngineSupervisor(
                placement, self._context, self._make_launch, self._changed.set
            )
            self._engines[name] = engine
            if not is_first or placement.idle_seconds is None:
                engine.request_start()
        self._changed.set()

    async def _follow_demand(self) -> None:
        """Reads devices in a thread, so that a driver that hangs does not stop the heartbeat."""
        read_at, in_use = 0.0, self._devices_in_use()
        while True:
            await asyncio.sleep(_ALLOCATE_SECONDS)
            placements = [engine.placement for engine in self._engines.values()]
            await self._demand.read({p.deployment for p in placements if p.idle_seconds})
            while in_use != self._devices_in_use() or time.monotonic() > read_at + _READ_SECONDS:
                in_use = self._devices_in_use()
                await asyncio.to_thread(self._devices.read, in_use)
                read_at = time.monotonic()
            self._allocate()

    def _allocate(self) -> None:
        """Starts the replicas that are wanted and have room, and puts others to sleep."""
        replicas = [engine.as_replica(self._demand) for engine in self._engines.values()]
        decided = plan(replicas, list(self._devices.latest.values()))
        for name, engine in self._engines.items():
            if name in decided.start:
                devices = decided.start[name]
                engine.start(devices, beside_sleepers=self._has_sleepers(devices, beside=engine))
            elif name in decided.sleep:
                engine.go_to_sleep(self._demand)
            elif engine.phase == "down":
                engine.stay_down(decided.blocked_by.get(name, ()))
            else:
                engine.serve_on()

    def _has_sleepers(self, devices: list[str], beside: EngineSupervisor) -> bool:
        """Whether another deployment, which may sleep, holds one of these devices."""
        return any(
            each.phase != "down"
            and each.placement.idle_seconds is not None
            and each.placement.deployment != beside.placement.deployment
            and not set(each.devices).isdisjoint(devices)
            for each in self._engines.values()
        )

    def _devices_in_use(self) -> list[str]:
        """One entry for each engine that holds a device."""
        running = (engine for engine in self._engines.values() if engine.phase != "down")
        return [device for engine in running for device in engine.devices]

    def _make_launch(self, engine: EngineSupervisor) -> Launch:
        for name in engine.devices:
            problem = self._devices.latest[name].problem
            if problem or (engine.placement.runtime == ACE and self._devices.ace_problem(name)):
                raise CannotStart(problem or self._devices.ace_problem(name))
        sharing = [each for each in self._engines.values() if _shares_with(each, engine)]
        devices = [device for each in sharing for device in each.devices]
        return Launch(
            placement=engine.placement,
            device=",".join(engine.devices),
            threads=max(1, self._cores // len(sharing)),
            neighbours=max(map(devices.count, engine.devices)),
            host=self._settings.host,
            port=engine.port,
            advertise=self._settings.advertise,
            kv_folder=self._kv_folder(engine.placement),
        )

    def _kv_folder(self, placement: Placement) -> str:
        try:
            return str(self._kv_folders.make(placement)) if has_disk_tier(placement) else ""
        except OSError as error:
            raise CannotStart(
                f"Worker {self._name} cannot keep a disk tier in {error.filename}: "
                f"{error.strerror}. Start it with another --data-dir."
            ) from None

    async def _announce(self) -> None:
        while True:
            self._changed.clear()
            with suppress(BusError):
                remembered = await self._link.announce(WORKERS, self._name, self.heartbeat())
                if self._engines and not remembered:  # Redis has lost the gateways' reports too
                    self._demand.doubt()
                await asyncio.gather(*map(self._send_log, self._engines.values()))
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await self._changed.wait()

    def heartbeat(self) -> WorkerHeartbeat:
        return WorkerHeartbeat(
            name=self._name,
            host=socket.gethostname(),
            devices=self._devices.names,
            device_details=tuple(self._devices.latest.values()),
            driver=self._devices.driver,
            gpu_problem=self._devices.gpu_problem(),
            engines=tuple(engine.describe() for engine in self._engines.values()),
            runtimes=self._runtimes,
            allows_extra_args=self._settings.allow_extra_args,
            cores=self._cores,
            memory_bytes=psutil.virtual_memory().total,
            url=f"http://{authority(self._settings.advertise, self._settings.port)}",
            ignored_messages={str(reason): count for reason, count in codec.ignored.items()},
        )

    async def _send_log(self, engine: EngineSupervisor) -> None:
        version, sent_at = self._logs_sent.get(engine, (0, 0.0))
        if version != engine.log_tail.version or time.monotonic() > sent_at + _RESEND_LOG_SECONDS:
            self._logs_sent[engine] = (engine.log_tail.version, time.monotonic())
            note = EngineLog(engine.log_tail.lines())
            await self._link.set_value(LOGS, engine.placement.log_name, note)


def _shares_with(other: EngineSupervisor, engine: EngineSupervisor) -> bool:
    """Whether `other` takes a share of the cores and memory when `engine` starts.

    One that cannot start takes none, except from a failed sibling: the two may recover together.
    """
    is_sibling = other.placement.deployment == engine.placement.deployment
    if other.cannot_start:
        return is_sibling and engine.cannot_start
    return other.phase != "down"
