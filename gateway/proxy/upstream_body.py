"""The body that an engine is sent: the client's, less what it may not set, plus cache controls."""

import secrets
from collections.abc import Collection, Iterable

import msgspec

from bus.engine import DIRECTIVE_FIELD, CacheDirective, Mark
from gateway.prompt.fields import Fields
from gateway.proxy.router import Route
from gateway.request import ParsedRequest

HINTS = ("cache_prefix_id", "enable_radix_attention")
ADDED_FIELDS = (*HINTS, "cache_salt", "stream_options")  # those that an engine might not know

# Steering fields reach past the request: into other tenants' cache, other hosts or engine code.
STEERING_FIELDS = frozenset(
    {
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "chat_template",
        "custom_logit_processor",
        "data_parallel_rank",
        "disagg_local_prefill",
        "disagg_prefill_dp_rank",
        "disaggregated_params",
        "ec_transfer_params",
        "extra_key",
        "id_slot",
        "kv_transfer_params",
        "logits_processors",
        "lora_request",
        "migration_request",
        "preserve_cache",
        "routed_dp_rank",
        "session_params",
        "vllm_xargs",
        "with_cache",
    }
)

_OURS = (*HINTS, "cache_salt", DIRECTIVE_FIELD)


def steering_fields(fields: Fields) -> list[str]:
    if STEERING_FIELDS.isdisjoint(fields):
        return []
    return sorted(
        name for name in STEERING_FIELDS & fields.keys() if bytes(fields[name]) != b"null"
    )


def upstream_body(
    request: ParsedRequest, route: Route, model: str, omitted_fields: Collection[str]
) -> bytes:
    api, dialect = request.api, route.endpoint.dialect
    body: dict[str, object] = dict(request.fields)
    api.adapt(body, dialect)
    for name in (*_OURS, *api.optional_fields.intersection(dialect.refuses)):
        body.pop(name, None)
    if model != request.model:
        body["model"] = model
    if request.prompt.hashes:
        body.update(_cache_controls(request, route))
    elif api.route in dialect.salted_routes:  # embeddings and rerank, which have no static prefix
        body["cache_salt"] = _salt(request, reuses=request.head.key.skills.radix_cache_attention)
    for name in omitted_fields:
        body.pop(name, None)
    return msgspec.json.encode(body)


def _cache_controls(request: ParsedRequest, route: Route) -> Iterable[tuple[str, object]]:
    dialect, reusable = route.endpoint.dialect, request.reusable_segments
    if request.stream:
        yield "stream_options", {**request.stream_options, "include_usage": True}
    if dialect.takes_hints:
        if turn_hash := request.prompt.turn_hash(reusable):
            yield "cache_prefix_id", turn_hash
        yield "enable_radix_attention", request.head.key.skills.radix_cache_attention
    if dialect.takes_directive:
        yield DIRECTIVE_FIELD, _directive(request, route)
    if request.api.route in dialect.salted_routes:
        yield "cache_salt", _salt(request, reuses=reusable > 0)
    if not reusable:
        yield from dialect.reuse_off.items()


def _salt(request: ParsedRequest, reuses: bool) -> str:
    return request.salt if reuses else secrets.token_hex(32)


def _directive(request: ParsedRequest, route: Route) -> CacheDirective:
    key, hashes = request.head.key, memoryview(route.chain.hashes).cast("q")
    marks = zip(hashes, request.prompt.places, strict=False)
    both_skills = key.skills.prefix_kv_cache and key.skills.radix_cache_attention
    return CacheDirective(
        namespace=request.salt,
        tenant=key.tenant,
        flow=request.flow,
        marks=tuple(Mark(mark, message, offset) for mark, (message, offset) in marks),
        reuse_marks=None if key.skills.radix_cache_attention else request.reusable_segments,
        protect_marks=request.prompt.static if both_skills else 0,
        request_id=request.head.request_id,
        session=request.session,
        pin=request.pin,
        pull_from=route.pull_from,
        most_cached=route.most_cached,
    )
