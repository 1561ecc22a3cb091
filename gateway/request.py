"""The parse stage, and the values that describe a request before and after it."""

import time
from array import array
from functools import lru_cache
from hashlib import sha256
from typing import Any, Self

from msgspec import Raw, Struct, field, structs

from bus.cache import Chain, Flow
from bus.catalog import DevKey, Skills, Tenant
from bus.engine import Hold
from bus.grant import Grant
from bus.secret import Secret
from gateway.apis import APIS, ClientApi
from gateway.dialects.dialect import CHAT
from gateway.errors import BadRequest
from gateway.limits.uploads import QUICK_BODY_BYTES
from gateway.prompt import sessions
from gateway.prompt.end_users import end_user_hash, end_user_in
from gateway.prompt.fields import Fields, parse, raw, read
from gateway.prompt.json_limits import MAX_VALUES, is_light
from gateway.prompt.repairs import repaired
from gateway.prompt.segments import Prompt, segment
from gateway.routing.rules import RoutingTable
from gateway.tracing import Trace

MAX_MODEL_LENGTH = 256
MAX_REPLIES = 16_384  # as in vLLM. An engine refuses a larger `n`, so it counts as this

_QUICK_SEGMENTS = 2_000
_QUICK_VALUES = 60_000
_OPTIONS = dict[str, Any]
_REPLY_FIELDS = ("stream", "stream_options", "max_completion_tokens", "min_tokens", "n", "best_of")
_PLACEHOLDER_QUESTION = raw({"role": "user", "content": "Hi"})


class RequestHead(Struct, frozen=True, kw_only=True):
    """What is known of an authenticated request before its body is read."""

    request_id: str
    path: str  # a key of APIS
    headers: dict[bytes, bytes]
    key: DevKey
    tenant: Tenant
    grant: Grant | None
    routing_table: RoutingTable  # the catalog as it was on arrival
    trace: Trace
    arrived_at: float
    began: float = field(default_factory=time.monotonic)  # its duration ignores the wall clock


class ParsedRequest(Struct, frozen=True, kw_only=True, weakref=True):
    """A request in the form that engines take. A stage that needs another makes a copy."""

    head: RequestHead
    api: ClientApi  # translates the reply
    model: str  # as the client named it
    fields: Fields
    stream: bool
    stream_options: dict[str, Any]
    prompt: Prompt
    reusable_segments: int  # the head of the prompt that the key's skills let an engine reuse
    salt: str
    flow: Flow
    end_user: str
    session: Hold | None
    pin: Hold | None = None
    only_endpoint: str = ""  # a grant may name the one endpoint to use
    is_prefill: bool = False  # it is sent only so that an engine computes its prompt

    @property
    def is_large(self) -> bool:
        """Whether a pass over its body would hold up the streams on the event loop."""
        size = sum(map(len, self.fields.values()))
        return size > QUICK_BODY_BYTES or len(self.prompt.hashes) > _QUICK_SEGMENTS

    @property
    def conversation(self) -> bytes:
        """An id that is the same for every turn of a conversation."""
        prompt = self.prompt
        return prompt.hashes[prompt.opening - 1] if prompt.hashes else self.head.request_id.encode()

    @property
    def protected_segments(self) -> int:
        """The static prefix, if the key's skills have an ACE engine protect it."""
        skills = self.head.key.skills
        return self.prompt.static if skills.prefix_kv_cache and skills.radix_cache_attention else 0

    @property
    def tie_breaker(self) -> int:
        """The first reusable segment past the static prefix. Questions on one document share it."""
        if not self.reusable_segments:
            return hash(self.head.request_id)
        position = min(self.prompt.static, self.reusable_segments - 1)
        return int.from_bytes(self.prompt.hashes[position])

    @property
    def replies(self) -> int:
        return min(_count(self.fields, "n") or 1, MAX_REPLIES) if "n" in self.fields else 1

    def output_tokens(self, typical_reply: float) -> int:
        """The tokens that its replies are expected to have in all."""
        if not self.prompt.hashes:
            return 0
        limits = (_count(self.fields, "max_completion_tokens"), _count(self.fields, "max_tokens"))
        return min(filter(None, (*limits, round(typical_reply)))) * self.replies

    def chain(self, model: str, segments: int = 0) -> Chain:
        """The reusable segments, or this many, with hashes that no other salt or model shares."""
        count = segments or self.reusable_segments
        hashes = int.from_bytes(b"".join(self.prompt.hashes[:count]))
        mask = int.from_bytes(_mask(self.salt, model) * count)
        sizes = array("q", self.prompt.sizes[:count])
        return Chain(self.head.key.tenant, (hashes ^ mask).to_bytes(8 * count), sizes.tobytes())

    def prefill_only(self) -> Self:
        """The same prompt with a reply of one token, for an engine that is only to compute it."""
        fields = {name: each for name, each in self.fields.items() if name not in _REPLY_FIELDS}
        fields["max_tokens"] = raw(1)
        return structs.replace(self, fields=fields, stream=False, session=None, is_prefill=True)


def is_quick(head: RequestHead, body: bytes) -> bool:
    """Whether the body may be parsed on the event loop. Plain chat is read a message at a time."""
    if len(body) <= (MAX_VALUES if head.path == CHAT else _QUICK_VALUES):
        return True
    return len(body) <= QUICK_BODY_BYTES and is_light(body, _QUICK_VALUES)


def translate(head: RequestHead, body: bytes) -> tuple[ClientApi, str]:
    """The body as its client API reads it, and the model that it names."""
    api_type = APIS[head.path]
    # Plain chat's messages go straight to `segment`, which bounds their nesting as it reads them.
    fields = parse(body, "messages" if api_type is ClientApi else "", api_type.token_field)
    api = api_type(fields, head.request_id)
    model = read(api.fields, "model", str)
    if not model:
        raise BadRequest("`model` is required. /v1/models lists this key's models.", "model")
    if len(model) > MAX_MODEL_LENGTH:
        raise BadRequest(f"`model` has at most {MAX_MODEL_LENGTH} characters.", "model")
    return api, model


def parse_request(head: RequestHead, api: ClientApi, model: str, secret: Secret) -> ParsedRequest:
    key, fields = head.key, api.fields
    stream = bool(read(fields, "stream", bool))
    stream_options: _OPTIONS = read(fields, "stream_options", _OPTIONS) or {}
    prompt = segment(key.tenant, api.route, fields)
    if prompt.needs_repair:
        fields = api.fields = repaired(fields)
        prompt = segment(key.tenant, api.route, fields)
    reusable = reusable_segments(prompt, key.skills)
    salt, session = _tenant_salt(secret, head.tenant.namespace), None
    end_user = api.end_user or end_user_in(head.headers)
    flow = Flow(key.priority, key.tenant, key.id, end_user_hash(end_user, salt))
    if api.session and reusable:
        session = Hold(sessions.hold_name(salt, api.session), sessions.IDLE_SECONDS)
    if clients_salt := read(fields, "cache_salt", str):
        salt = sha256(f"{salt}:{clients_salt}".encode()).hexdigest()
    request = ParsedRequest(
        head=head,
        api=api,
        model=model,
        fields=fields,
        stream=stream,
        stream_options=stream_options,
        prompt=prompt,
        reusable_segments=reusable,
        salt=salt,
        flow=flow,
        end_user=end_user,
        session=session,
    )
    return _apply_grant(request, head.grant) if head.grant else request


def reusable_segments(prompt: Prompt, skills: Skills) -> int:
    if skills.radix_cache_attention:
        return len(prompt.hashes)
    return prompt.static if skills.prefix_kv_cache else 0


def _count(fields: Fields, name: str) -> int:
    """A field that holds a count, or 0. The engine judges any other value."""
    digits = bytes(fields.get(name, b""))
    return int(digits) if digits.isdigit() and len(digits) < 10 else 0


def _apply_grant(request: ParsedRequest, grant: Grant) -> ParsedRequest:
    request = structs.replace(request, only_endpoint=grant.endpoint, pin=grant.pin)
    if grant.pin is None:
        return request
    if 0 < request.prompt.static == len(request.prompt.hashes):
        # Many templates need a user's turn, or print the tools in it. The added turn gets no mark.
        messages: list[Raw] = read(request.fields, "messages", list[Raw]) or []
        fields = {**request.fields, "messages": raw([*messages, _PLACEHOLDER_QUESTION])}
        request = structs.replace(request, fields=fields)
    return request.prefill_only()


@lru_cache(maxsize=4096)
def _tenant_salt(secret: Secret, namespace: str) -> str:
    return secret.tenant_salt(namespace)


@lru_cache(maxsize=4096)
def _mask(salt: str, model: str) -> bytes:
    return sha256(f"{salt}:{model}".encode()).digest()[:8]
