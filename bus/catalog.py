"""The whole configuration, as control publishes it to gateways and workers."""

from typing import ClassVar, Literal

from msgspec import Struct

from bus.spending import Period

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["none", "int8", "mxfp4", "fp8"]
KVDType = Literal["auto", "fp8"]
Eviction = Literal["adaptive", "lru"]
Task = Literal["generate", "embed", "rerank"]
Role = Literal["both", "prefill", "decode"]
MediaUrls = Literal["none", "public", "any"]
TenantMark = Literal["auto", "always", "never"]
Priority = Literal["interactive", "normal", "batch"]

# While two priorities both wait, they are served in this ratio, so that none is starved.
PRIORITY_WEIGHTS: dict[Priority, int] = {"interactive": 25, "normal": 5, "batch": 1}


def lower_priority(one: str, other: str) -> Priority:
    return next(each for each in reversed(PRIORITY_WEIGHTS) if each in (one, other))


class Skills(Struct, frozen=True):
    prefix_kv_cache: bool = True
    radix_cache_attention: bool = True


class DevKey(Struct, frozen=True, kw_only=True):
    """A key that has not been revoked. A limit of None is no limit."""

    id: int
    name: str
    digest: str
    tenant: str
    skills: Skills = Skills()
    models: tuple[str, ...] = ()  # empty: every alias
    rpm: int | None = None
    tpm: int | None = None
    max_concurrent: int | None = None
    budget: int | None = None  # in the units of `bus.money`, as all money here is
    budget_period: Period = "month"
    priority: Priority = "normal"
    expires_at: float | None = None


class Tenant(Struct, frozen=True, kw_only=True):
    """The limits that bind all the keys of a tenant together."""

    id: int  # its `bus.spending.tenant_account`, which is never a key's id
    name: str
    namespace: str  # the source of its salt, which a rename leaves as it is
    models: tuple[str, ...] = ()  # empty: every alias
    rpm: int | None = None
    tpm: int | None = None
    budget: int | None = None
    budget_period: Period = "month"
    max_concurrent: ClassVar[None] = None


class Prices(Struct, frozen=True):
    """What an alias charges for a million tokens."""

    input: int = 0
    cached: int = 0
    output: int = 0


class Destination(Struct, frozen=True, kw_only=True):
    """A group of endpoints that serve the same model."""

    name: str
    endpoints: tuple[str, ...] = ()
    hosted: bool = False  # its endpoints are the engines of the deployment of the same name
    may_sleep: bool = False  # that deployment has `idle_seconds`
    task: Task = "generate"  # of a deployment's model. Any other destination is sent every route
    engine: str = "auto"
    encrypted_api_key: str = ""
    encrypted_headers: str = ""  # JSON: values by name
    encrypted_queries: str = ""  # JSON: the query string of each endpoint that hides a secret
    kv_capacity_tokens: int | None = None
    allowed_fields: tuple[str, ...] = ()  # engine-steering fields that clients may send
    max_in_flight: int | None = None  # requests at once on each endpoint; None: learned
    max_queue_seconds: float = 240.0
    media_urls: MediaUrls = "none"  # which URLs its engines may be asked to fetch
    tenant_mark: TenantMark = "auto"  # "auto": where the engine takes no salt


class Rule(Struct, frozen=True, kw_only=True):
    id: int
    model_alias: str
    destination: str
    upstream_model: str = ""
    weight: int = 1
    priority: int = 0
    tenant: str | None = None
    dev_key: int | None = None
    overflow_after_seconds: float | None = None  # a longer wait goes to the next priority


class EngineOptions(Struct, frozen=True, kw_only=True):
    kv_tokens: int | None = None  # None: sized from free memory
    kv_fraction: float | None = None  # the part of free memory to take then; None: by device
    host_kv_tokens: int = 0  # 0 turns a lower tier off
    disk_kv_tokens: int = 0
    pinned_share: float = 0.5  # of the device pool
    protected_share: float = 0.25
    eviction: Eviction = "adaptive"
    dtype: DType = "auto"
    quantization: Quantization = "none"
    kv_dtype: KVDType = "auto"
    speculation: bool = True


class ProgramOptions(Struct, frozen=True, kw_only=True):
    """For an engine other than ACE. None leaves the choice to the program."""

    task: Task | None = None
    kv_tokens: int | None = None
    dtype: DType = "auto"
    max_model_len: int | None = None
    max_running: int | None = None
    memory_fraction: float | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    eager: bool = False
    gpus: int | None = None  # that each replica spans
    pipeline_parallel: int | None = None  # the stages among which those are shared
    expert_parallel: bool | None = None
    quantization: Quantization = "none"
    kv_dtype: KVDType = "auto"
    host_kv_tokens: int = 0
    speculation: bool | None = None  # None: only with a draft model
    draft_model: str | None = None
    draft_tokens: int | None = None
    lora_adapters: dict[str, str] = {}  # by name, a path or a hub id
    chat_template: str | None = None  # its text
    build: str | None = None  # which of the worker's executables of this runtime
    extra_args: list[str] = []

    @property
    def tensor_parallel(self) -> int:
        return max(1, (self.gpus or 1) // (self.pipeline_parallel or 1))


class Placement(Struct, frozen=True, kw_only=True):
    """One engine that one worker should run."""

    name: str
    deployment: str
    worker: str
    model: str
    options: EngineOptions = EngineOptions()
    runtime: str = "ace"
    program_options: ProgramOptions = ProgramOptions()
    encrypted_env: str = ""
    media_urls: MediaUrls = "none"  # its destination's, for a program that fetches them
    role: Role = "both"  # steers the gateway; any engine can do either
    idle_seconds: int | None = None  # without a request, before it sleeps. None: never
    needed_bytes: int = 0  # on each of its devices; 0 while it is not known
    is_being_sized: bool = False  # control has not yet tried to work out `needed_bytes`
    deployment_uid: str = ""  # tells its deployment from a deleted one of the same name

    @property
    def log_name(self) -> str:
        return log_name(self.name, self.deployment_uid)


def log_name(engine: str, deployment_uid: str) -> str:
    """The name of an engine's log in `bus.topics.LOGS`."""
    return f"{deployment_uid}:{engine}"


class Catalog(Struct, frozen=True, kw_only=True):
    """The configuration. Readers use the last one published, which a restore may make older."""

    version: str = ""
    keys: tuple[DevKey, ...] = ()
    tenants: tuple[Tenant, ...] = ()
    aliases: tuple[str, ...] = ()
    prices: dict[str, Prices] = {}  # by alias; one that has none is absent
    rules: tuple[Rule, ...] = ()
    destinations: tuple[Destination, ...] = ()
    draining: tuple[str, ...] = ()  # endpoint URLs
    placements: tuple[Placement, ...] = ()
    hash_end_users: bool = False
    token_digests: tuple[str, ...] = ()  # of the API tokens, each of which may read /metrics
