"""Heartbeats: what each worker and gateway says of itself while it lives."""

import time
from typing import Literal

from msgspec import Struct, field

from bus.catalog import Priority, Task

CPU = "cpu"  # the name of the one device of a worker that offers no GPU

EngineState = Literal["starting", "downloading", "loading", "ready", "stopping", "asleep", "failed"]


class EngineFigures(Struct, frozen=True, kw_only=True):
    """An ACE engine's load now, and its counts since it started."""

    running_requests: int = 0
    waiting_requests: int = 0
    kv_used_tokens: dict[str, int] = field(default_factory=dict)  # by tier
    kv_capacity_tokens: dict[str, int] = field(default_factory=dict)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class EngineStatus(Struct, frozen=True, kw_only=True):
    """An engine's status, which it writes to its worker as a line of JSON on each change."""

    state: EngineState = "starting"
    detail: str = ""  # one line for a person; when failed, the cause and the way out
    progress: float | None = None  # 0 to 1, while downloading or loading
    url: str = ""  # names the endpoint everywhere
    grpc_url: str = ""
    boot_id: str = ""  # of an ACE engine
    kv_events_id: str = ""  # the `boot_id` of an outside engine's reports, while it has any
    capacity_tokens: int = 0
    max_model_len: int = 0
    figures: EngineFigures | None = None


class HostedEngine(Struct, frozen=True, kw_only=True):
    name: str
    deployment: str
    model: str
    device: str
    status: EngineStatus
    runtime: str = "ace"
    threads: int = 0  # its share of the cores when it started; 0 while it cannot start
    crashes: int = 0
    cannot_start: bool = False  # a start has failed, and none has succeeded since
    may_start: bool = True  # False in the pause after a failure, in which no request starts it


class EngineLog(Struct, frozen=True):
    """The last lines that an engine printed, through its restarts."""

    lines: tuple[str, ...] = ()


class Device(Struct, frozen=True, kw_only=True):
    """A GPU, a MIG slice of one, or the CPU, as its worker last read it."""

    name: str  # `cpu`, or `cuda:N` in the order that the worker offers them
    product: str = ""  # such as `NVIDIA H100 80GB HBM3`
    uuid: str = ""
    mig: bool = False  # no replica can span a MIG slice and another device
    unified_memory: bool = False  # a GPU whose memory is the machine's
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    total_bytes: int = 0
    free_bytes: int = 0
    other_bytes: int = 0  # held by programs that are not the worker's engines
    load: float | None = None  # 0 to 1
    problem: str = ""  # why it cannot be read; no engine is then started on it

    @property
    def usable_bytes(self) -> int:
        """What would be free if the worker ran no engine on it."""
        return self.total_bytes - self.other_bytes


class Driver(Struct, frozen=True):
    """The NVIDIA driver."""

    version: str
    cuda: tuple[int, int]  # the newest CUDA that it runs


class WorkerHeartbeat(Struct, frozen=True, kw_only=True):
    name: str
    host: str
    devices: tuple[str, ...] = ()
    device_details: tuple[Device, ...] = ()  # one for each of `devices`
    driver: Driver | None = None
    gpu_problem: str = ""  # why its GPUs cannot be used, with the way out
    engines: tuple[HostedEngine, ...] = ()
    runtimes: tuple[str, ...] = ("ace",)  # those that its own settings allow, by `build_name`
    allows_extra_args: bool = False
    cores: int = 0
    memory_bytes: int = 0
    url: str = ""  # of its /metrics
    ignored_messages: dict[str, int] = field(default_factory=dict)  # by reason
    at: float = field(default_factory=time.time)  # by its own clock


class EndpointLoad(Struct, frozen=True, kw_only=True):
    """An endpoint's conversations. Each gateway counts the whole fleet's: do not sum them."""

    running: int = 0
    idle: int = 0  # between two turns, with their room held
    waiting: int = 0
    running_tokens: int = 0  # a shared prefix counts once, here and in `idle_tokens`
    idle_tokens: int = 0
    waiting_tokens: int = 0
    capacity_tokens: int | None = None  # None: unknown, so no room is counted or held
    max_in_flight: int | None = None  # configured or learned; None: no limit was found


class QueueStatus(Struct, frozen=True, kw_only=True):
    """The requests that wait in one gateway for one destination. Sum these over the gateways."""

    destination: str
    waiting: dict[Priority, int] = field(default_factory=dict)
    longest_wait_seconds: float = 0.0


class EndpointStatus(Struct, frozen=True, kw_only=True):
    """One gateway's view of one endpoint."""

    url: str
    destination: str
    healthy: bool
    problem: str = ""  # if not healthy: `unreachable`, `unauthorized`, `stalled` or `ejected`
    detail: str = ""  # why it is not healthy, or that it is busy
    engine: str = ""  # as configured or detected
    task: Task = "generate"
    in_flight: int = 0
    configured_url: str = ""  # the destination's entry; a host name may stand for several `url`s
    draining: bool = False
    models: tuple[str, ...] = ()
    max_model_len: int | None = None
    advice: str = ""  # what the operator should change, such as a missing flag
    estimate_error: float | None = None  # recent |expected - reported| reuse ÷ prompt tokens
    queued: int = 0  # requests that wait for it in this gateway; summed, as `in_flight` is
    load: EndpointLoad = EndpointLoad()


class GatewayHeartbeat(Struct, frozen=True, kw_only=True):
    name: str
    catalog_version: str = ""
    endpoints: tuple[EndpointStatus, ...] = ()
    queues: tuple[QueueStatus, ...] = ()  # only those in which something waits
    at: float = field(default_factory=time.time)  # by its own clock


class Demand(Struct, frozen=True, kw_only=True):
    """One gateway's requests for a deployment that may sleep. Probes and pins are no requests."""

    destination: str
    idle_seconds: float | None = None  # 0 while one runs or waits. None: it has had none
    awaited: str = ""  # the replica that should wake for those that wait
    in_use: tuple[str, ...] = ()  # the replicas on which it has a request, or that it routes to


class GatewayDemand(Struct, frozen=True):
    destinations: tuple[Demand, ...] = ()
