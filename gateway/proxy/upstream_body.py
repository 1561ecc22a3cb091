"""The body that an engine is sent: the client's, less what it may not set, plus cache controls."""

import secrets
from collections.abc import Collection, Iterable

import msgspec
from msgspec import Raw

from bus.cache import request_tag
from bus.engine import DIRECTIVE_FIELD, CacheDirective, Mark
from gateway.dialects import Cloud
from gateway.dialects.dialect import CHAT
from gateway.prompt.fields import Fields, raw
from gateway.prompt.tenant_mark import mark_of, marked
from gateway.proxy.cloud_body import cloud_body
from gateway.proxy.isolation import isolation_of
from gateway.proxy.router import Route
from gateway.request import ParsedRequest

HINTS = ("cache_prefix_id", "enable_radix_attention")
ADDED_FIELDS = (*HINTS, "cache_salt", "stream_options")  # those that an engine might not know

_OURS = (*HINTS, "cache_salt", "session_id", DIRECTIVE_FIELD)


def upstream_body(
    request: ParsedRequest, route: Route, model: str, omitted_fields: Collection[str]
) -> tuple[bytes, bool]:
    """The body, and whether the reply must hide what was reused."""
    api, dialect = request.api, route.endpoint.dialect
    body: dict[str, object] = dict(request.fields)
    api.adapt(body, dialect)
    for name in (*_OURS, *api.optional_fields.intersection(dialect.refuses)):
        body.pop(name, None)
    if dialect.adapt_chat and api.route == CHAT:
        fields = _encoded(body)
        dialect.adapt_chat(fields)
        body = {**fields}
    if isinstance(dialect, Cloud):
        allowed = request.head.routing_table.destination(route.rule.destination).allowed_fields
        body = {**cloud_body(_encoded(body), api.route, dialect, allowed, omitted_fields)}
    isolation = isolation_of(request, route, omitted_fields)
    if isolation.marked:
        for name, value in marked(_encoded(body), mark_of(request.salt)).items():
            del body[name]  # Ollama ignores the case of names, and takes the last
            body[name] = value
    if model != request.model:
        body["model"] = model
    if request.prompt.hashes:
        body.update(_cache_controls(request, route, isolation.no_reuse))
    elif api.route in dialect.salted_routes:  # embeddings and rerank, which have no static prefix
        body["cache_salt"] = _salt(request, reuses=request.head.key.skills.radix_cache_attention)
    for name in omitted_fields:
        body.pop(name, None)
    return msgspec.json.encode(body), isolation.no_reuse


def _encoded(body: dict[str, object]) -> Fields:
    return {name: value if isinstance(value, Raw) else raw(value) for name, value in body.items()}


def _cache_controls(
    request: ParsedRequest, route: Route, no_reuse: bool
) -> Iterable[tuple[str, object]]:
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
    if route.endpoint.kv_events_id and "session_params" not in request.fields:  # SGLang takes one
        yield "session_id", request_tag(request.head.request_id, request.head.key.tenant)
    elif dialect.takes_session_id and request.session and "session_id" in request.fields:
        yield "session_id", request.session.name  # an engine's sessions have no tenant of their own
    if no_reuse or not reusable:
        yield from dialect.reuse_off.items()


def _salt(request: ParsedRequest, reuses: bool) -> str:
    return request.salt if reuses else secrets.token_hex(32)


def _directive(request: ParsedRequest, route: Route) -> CacheDirective:
    key, hashes = request.head.key, memoryview(route.chain.hashes).cast("q")
    marks = zip(hashes, request.prompt.places, strict=False)
    return CacheDirective(
        namespace=request.salt,
        tenant=key.tenant,
        flow=request.flow,
        marks=tuple(Mark(mark, message, offset) for mark, (message, offset) in marks),
        reuse_marks=None if key.skills.radix_cache_attention else request.reusable_segments,
        protect_marks=request.protected_segments,
        request_id=request.head.request_id,
        session=request.session,
        pin=request.pin,
        pull_from=route.pull_from,
        most_cached=route.most_cached,
    )
