"""One endpoint, and what this gateway has learned about it."""

import asyncio
import math
import time
import zlib
from typing import Protocol

from msgspec import Struct

from bus.catalog import Role
from bus.presence import EndpointStatus
from gateway.dialects import DIALECTS, GENERIC, Cloud, Dialect
from gateway.dialects.dialect import ROUTES
from gateway.endpoints.discovery import Address
from gateway.endpoints.health import Health, State
from gateway.upstream.token_counts import TokenCounts
from gateway.upstream.url import api_paths

SPEED_SAMPLES = 16  # the span of the running means, and the replies timed before one is used
SPEED_FLOOR_SECONDS = 0.002  # differences below this are noise
MIN_REPLY_TOKENS = 64  # even the shortest reply holds a place in the batch
UNREPORTED_REPLIES = 3  # replies without cached tokens before the status advises a flag
CLOUD_PLACES = 4096  # requests at once. A cloud has no knee to learn, and says 429 when it is full
MAX_RATE_LIMIT_SECONDS = 60.0


class RunningRequest(Protocol):
    """A request that an endpoint is working on."""

    is_stream: bool
    prefill_tokens: int  # 0 from its first byte on

    def check_timeouts(self, now: float) -> None: ...


class Target(Struct, frozen=True):
    """What a request asked of an engine."""

    model: str
    route: str


class Endpoint:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.url = address.url
        self.seed = zlib.crc32(address.url.encode())
        self.transport = address.transport()
        self.api_paths = api_paths(address.url)  # several, until one has answered
        self.health = Health()
        self.redaction = address.redaction()
        self.draining = False
        self.role: Role = "both"
        # A pull carries the fleet's token, so an engine's own claim to be ACE is not enough.
        self.can_pull = address.engine == "ace"

        self.dialect = GENERIC
        self.probed = asyncio.Event()  # set after the first try at detecting its dialect
        self.models: dict[str, int | None] = {}  # each with its window
        self.adapters: dict[str, str] = {}  # the LoRA adapters among them, each with its base
        self.capacity_tokens = address.capacity_tokens
        self.max_input_tokens: int | None = None  # set where its pool limits a prompt
        self.slots: int | None = None  # set where it states how many requests it runs at once
        self.tier_tokens: dict[str, int] = {}  # a hosted ACE engine's capacity, by tier
        self.locked_pages: set[str] = set()  # those that refuse our key
        self.kv_events_id = ""  # set while a worker reports its cache from its KV events
        self.rejected_fields: frozenset[str] = frozenset()  # fields of ours that it has refused
        self.requires_own_model_name = False  # it answers 404 to any model name but its own
        # The conversations whose `max_tokens` did not fit, each with that limit plus its prompt.
        self.oversized_limits: dict[bytes, int] = {}
        self.text_only_until: dict[tuple[str, str], float] = {}  # by a tenant's salt and a model

        self.running: set[RunningRequest] = set()
        # The `running` of the endpoints at this URL that it replaced, as after a rename.
        self.running_before: list[set[RunningRequest]] = []
        self.attempts = 0
        self.last_sent = Target("", ROUTES[address.task][0])
        self.last_served: Target | None = None
        self.reports_reuse = False
        self.reply_tokens = 128.0  # a running mean
        self.seconds_per_token = 0.0  # typical for a reply; 0 until it is known
        self._unreported = 0
        self._log_seconds = 0.0
        self._timed = 0
        self._rate_limited_until = 0.0
        self.set_dialect(DIALECTS.get(address.engine, GENERIC))

    def set_dialect(self, dialect: Dialect) -> None:
        if isinstance(dialect, Cloud) != self.is_cloud:
            self.slots = None if self.is_cloud else CLOUD_PLACES
        self.dialect = dialect
        self.health.is_passive = self.is_cloud

    @property
    def is_cloud(self) -> bool:
        return isinstance(self.dialect, Cloud)

    @property
    def is_ready(self) -> bool:
        """Whether it should be sent a request that has anywhere else to go or to wait."""
        until = self._rate_limited_until
        return self.health.up and (not until or time.monotonic() >= until)

    def rate_limited(self, seconds: float) -> None:
        self._rate_limited_until = time.monotonic() + min(seconds, MAX_RATE_LIMIT_SECONDS)

    @property
    def window(self) -> int | None:
        return min(filter(None, [*self.models.values(), self.max_input_tokens]), default=None)

    @property
    def serves_pulls(self) -> bool:
        """Whether other engines can pull from it. One that is stopping may refuse all else."""
        health = self.health
        answers = health.state is State.HEALTHY or (
            self.draining and health.refused_at is None and health.state is not State.STALLED
        )
        return self.can_pull and answers and self.url.startswith("http")

    def window_of(self, model: str) -> int | None:
        if listed := self.models.get(model):
            return min(listed, self.max_input_tokens or listed)
        return self.window

    def lists(self, model: str) -> bool:
        return model in self.models or f"{model}:latest" in self.models  # Ollama's default tag

    @property
    def base_models(self) -> list[str]:
        return [name for name in self.models if name not in self.adapters]

    def is_adapter(self, model: str) -> bool:
        """SGLang's own name for an adapter is `base:adapter`."""
        return model in self.adapters or model.rpartition(":")[2] in self.adapters

    def model_name(self, asked: str, *, is_exact: bool = False) -> str:
        """The name to send. `is_exact`: a rule gave it, so no other model may stand in."""
        if asked in self.adapters and self.dialect.prefixes_adapters:
            return f"{self.adapters[asked]}:{asked}"
        if is_exact or not self.requires_own_model_name or asked in self.adapters:
            return asked
        bases = self.base_models
        return bases[0] if len(bases) == 1 else asked

    def learn(self, counts: TokenCounts, decode_seconds: float | None) -> None:
        """Updates the running means from a finished chat or completions reply."""
        if counts.cached is None and self.reports_reuse and self.dialect.omits_zero:
            counts.cached = 0
        self.reports_reuse |= counts.cached is not None
        self._unreported += counts.cached is None
        if not counts.completion:
            return
        tokens = max(counts.completion, MIN_REPLY_TOKENS)
        self.reply_tokens += (tokens - self.reply_tokens) / SPEED_SAMPLES
        if decode_seconds is not None:
            self._timed += 1
            sample = math.log(decode_seconds / counts.completion + SPEED_FLOOR_SECONDS)
            self._log_seconds += (sample - self._log_seconds) / min(self._timed, SPEED_SAMPLES)
            self.seconds_per_token = (
                math.exp(self._log_seconds) if self._timed >= SPEED_SAMPLES else 0.0
            )

    def status(self, estimate_error: float | None) -> EndpointStatus:
        return EndpointStatus(
            url=self.url,
            destination=self.address.destination,
            healthy=self.health.up,
            problem="" if self.health.up else self.health.state.value,
            detail=self.health.detail,
            engine=self.dialect.name,
            task=self.address.task,
            in_flight=len(self.running) + sum(map(len, self.running_before)),
            configured_url=self.address.configured_url,
            draining=self.draining,
            models=tuple(self.models),
            max_model_len=self.window,
            advice=self._advice(),
            estimate_error=estimate_error,
        )

    def _advice(self) -> str:
        dialect = self.dialect
        if self.health.state is State.UNAUTHORIZED:
            return "It refuses the gateway. Check the destination's api_key."
        if self.is_cloud and self.locked_pages:
            return "It refuses to list its models for this key. Check the destination's api_key."
        if "cache_salt" in self.rejected_fields:
            return "It refuses cache_salt, so tenants share its cache and reuse cannot be off."
        if (
            dialect.report_flag
            and not self.reports_reuse
            and self._unreported >= UNREPORTED_REPLIES
        ):
            return f"It reports no cached tokens. Start {dialect.title} with {dialect.report_flag}."
        return ""
