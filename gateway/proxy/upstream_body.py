"""The body that an engine is sent: the client's, less what it may not set, plus cache controls."""

import secrets
from collections.abc import Collection, Iterable

import msgspec

from bus.cache import Chain
from bus.engine import DIRECTIVE_FIELD, CacheDirective, Mark
from gateway.dialects import Dialect
from gateway.prompt.fields import Fields
from gateway.request import ParsedRequest

HINTS = ("cache_prefix_id", "enable_radix_attention")
ADDED_FIELDS = (*HINTS, "cache_salt", "stream_options")  # those that an engine might not know

# These reach past the request: into other tenants' cache, other hosts, or the engine's code.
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
    job: ParsedRequest,
    chain: Chain,
    model: str,
    dialect: Dialect,
    rejected_fields: Collection[str],
    pull_from: str,
) -> bytes:
    """`unwanted` names the ADDED_FIELDS that this endpoint has refused."""
    body: dict[str, object] = dict(job.fields)
    for name in (*_OURS, *job.optional_fields.intersection(dialect.refuses)):
        body.pop(name, None)
    if job.lenient_tools and not dialect.takes_strict_tools:
        body["tools"] = job.lenient_tools
    if model != job.model:
        body["model"] = model
    if job.prompt.hashes:
        body.update(_additions(job, chain, dialect, pull_from))
        for name in rejected_fields:
            body.pop(name, None)
    elif job.route in dialect.salted_routes:  # embeddings and rerank, which have no static prefix
        body["cache_salt"] = _salt(job, reuses=job.key.skills.radix_cache_attention)
    return msgspec.json.encode(body)


def _additions(
    job: ParsedRequest, chain: Chain, dialect: Dialect, pull_from: str
) -> Iterable[tuple[str, object]]:
    if job.stream:
        yield "stream_options", {**job.stream_options, "include_usage": True}
    if dialect.takes_hints:
        if turn_hash := job.prompt.turn_hash(job.covered):
            yield "cache_prefix_id", turn_hash
        yield "enable_radix_attention", job.key.skills.radix_cache_attention
    if dialect.takes_directive:
        yield DIRECTIVE_FIELD, _directive(job, chain, pull_from)
    if job.route in dialect.salted_routes:
        yield "cache_salt", _salt(job, reuses=job.covered > 0)
    if not job.covered:
        yield from dialect.reuse_off.items()


def _salt(job: ParsedRequest, reuses: bool) -> str:
    return job.salt if reuses else secrets.token_hex(32)


def _directive(job: ParsedRequest, chain: Chain, pull_from: str) -> CacheDirective:
    skills, hashes = job.key.skills, memoryview(chain.hashes).cast("q")
    marks = zip(hashes, job.prompt.places, strict=False)
    both = skills.prefix_kv_cache and skills.radix_cache_attention
    return CacheDirective(
        namespace=job.salt,
        tenant=job.key.tenant,
        marks=tuple(Mark(mark, message, offset) for mark, (message, offset) in marks),
        reuse_marks=None if skills.radix_cache_attention else job.covered,
        protect_marks=job.prompt.static if both else 0,
        request_id=job.request_id,
        session=job.session,
        pin=job.pin,
        pull_from=pull_from,
        most_cached=job.most_cached,
    )
