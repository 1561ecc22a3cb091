"""One request as the gateway understands it: whose it is, its prompt, and how far it may reuse."""

import copy
from array import array
from functools import lru_cache
from hashlib import sha256
from typing import Any, Self

from msgspec import Raw

from bus.cache import Chain
from bus.catalog import DevKey, Skills
from bus.engine import Hold
from bus.grant import Grant
from bus.secret import Secret
from gateway.apis import ClientApi
from gateway.errors import BadRequest
from gateway.prompt import sessions
from gateway.prompt.fields import raw, read
from gateway.prompt.segments import Prompt, segment
from gateway.routing.cost import Candidate
from gateway.tracing import Trace

MAX_MODEL_LENGTH = 256

_OPTIONS = dict[str, Any]
_REPLY_FIELDS = ("stream", "stream_options", "max_completion_tokens", "min_tokens", "n", "best_of")
_ANY_QUESTION = raw({"role": "user", "content": "Hi"})


class ParsedRequest:
    def __init__(
        self, api: ClientApi, key: DevKey, model: str, secret: Secret, trace: Trace = ()
    ) -> None:
        self.request_id = api.request_id
        self.trace = trace
        self.route = api.route
        self.fields = fields = api.fields
        self.optional_fields = api.optional_fields
        self.lenient_tools = api.lenient_tools
        self.key = key
        self.model = model
        self.stream = bool(read(fields, "stream", bool))
        self.stream_options: dict[str, Any] = read(fields, "stream_options", _OPTIONS) or {}
        self.prompt = segment(key.tenant, self.route, fields)
        self.covered = covered_segments(self.prompt, key.skills)
        self.weighed: tuple[list[str], list[Candidate], list[float]] | None = None  # URLs, costs
        self._last_chain: tuple[str, int, Chain] | None = None
        self.only_endpoint = ""
        self.pin: Hold | None = None
        self.session: Hold | None = None
        self.most_cached: int | None = None  # set once another engine has prefilled the rest
        self.salt = _tenant_salt(secret, key.tenant)
        if api.session and self.covered:
            self.session = Hold(sessions.hold_name(self.salt, api.session), sessions.IDLE_SECONDS)
        if narrowing := read(fields, "cache_salt", str):
            self.salt = sha256(f"{self.salt}:{narrowing}".encode()).hexdigest()

    @property
    def conversation(self) -> bytes:
        """The same for every turn of a conversation."""
        prompt = self.prompt
        return prompt.hashes[prompt.opening - 1] if prompt.hashes else self.request_id.encode()

    @property
    def tie_breaker(self) -> int:
        """The first covered segment past the static prefix: alike for one document's questions."""
        if not self.covered:
            return hash(self.request_id)
        return int.from_bytes(self.prompt.hashes[min(self.prompt.static, self.covered - 1)])

    def obey(self, grant: Grant) -> None:
        self.only_endpoint, self.pin = grant.endpoint, grant.pin
        if self.pin is None:
            return
        self._ask_for_one_token()
        if 0 < self.prompt.static == len(self.prompt.hashes):
            # Many templates need a user's turn, or print the tools in it. It gets no mark.
            messages: list[Raw] = read(self.fields, "messages", list[Raw]) or []
            self.fields["messages"] = raw([*messages, _ANY_QUESTION])

    def prefill_only(self) -> Self:
        """The same prompt, for an engine that is only to compute it."""
        job = copy.copy(self)
        job._ask_for_one_token()
        return job

    def chain(self, upstream_model: str, segments: int = 0) -> Chain:
        """The covered segments, or this many, with hashes that no other salt or model shares."""
        count = segments or self.covered
        if self._last_chain and self._last_chain[:2] == (upstream_model, count):
            return self._last_chain[2]
        hashes = int.from_bytes(b"".join(self.prompt.hashes[:count]))
        mask = int.from_bytes(_mask(self.salt, upstream_model) * count)
        sizes = array("q", self.prompt.sizes[:count])
        chain = Chain(self.key.tenant, (hashes ^ mask).to_bytes(8 * count), sizes.tobytes())
        self._last_chain = upstream_model, count, chain
        return chain

    def _ask_for_one_token(self) -> None:
        self.fields = {
            name: each for name, each in self.fields.items() if name not in _REPLY_FIELDS
        }
        self.fields["max_tokens"] = raw(1)
        self.stream, self.session = False, None


def covered_segments(prompt: Prompt, skills: Skills) -> int:
    """How much of a prompt a key's skills let an engine reuse, and the gateway route by."""
    if skills.radix_cache_attention:
        return len(prompt.hashes)
    return prompt.static if skills.prefix_kv_cache else 0


def model_of(api: ClientApi) -> str:
    model = read(api.fields, "model", str)
    if not model:
        raise BadRequest("`model` is required. /v1/models lists this key's models.", "model")
    if len(model) > MAX_MODEL_LENGTH:
        raise BadRequest(f"`model` has at most {MAX_MODEL_LENGTH} characters.", "model")
    return model


@lru_cache(maxsize=4096)
def _tenant_salt(secret: Secret, tenant: str) -> str:
    return secret.tenant_salt(tenant)


@lru_cache(maxsize=4096)
def _mask(salt: str, model: str) -> bytes:
    return sha256(f"{salt}:{model}".encode()).digest()[:8]
