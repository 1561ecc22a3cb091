"""Test connection: what an endpoint is, what it serves, and whether its prefix cache works."""

import re
import secrets
from dataclasses import dataclass, field
from functools import partial

from gateway.dialects import Cloud, Dialect
from gateway.dialects.dialect import CHAT, EMBEDDINGS, RERANK
from gateway.endpoints.canary import BODIES
from gateway.endpoints.discovery import Address
from gateway.endpoints.identify import NO_SUCH_PAGE, Identity, identify
from gateway.upstream import Transport, UpstreamError
from gateway.upstream.server_info import POOL_READERS
from gateway.upstream.token_counts import TokenCounts, reported_in
from gateway.upstream.url import api_paths

PAGE_SECONDS = 5.0
PROMPT_SECONDS = 10.0
MAX_BYTES = 4 << 20

_PROMPT_WORDS = 300  # a token each, and more than two of vLLM's usual largest blocks
_CACHING_OFF = re.compile(rb'^vllm:cache_config_info\{.*\benable_prefix_caching="False"', re.M)
_NO_CACHE = re.compile(rb'^vllm:cache_config_info\{.*\bnum_gpu_blocks="1"', re.M)  # an encoder's
_ENCODER = "It serves embeddings or rerank, and no chat, so there is no reuse to check."
_CLOUD_UNTRIED = (
    "No prompt was sent, since that costs money. The first request will show whether the key "
    "may use the model."
)
_REFUSALS = {
    range(300, 400): "It redirects, and the gateway follows no redirect. Give the final URL.",
    (401, 403): "It wants an API key, or refuses the one given.",
    (404,): "It has no /v1/models. Check the port, and give the URL that stands before /v1.",
}


@dataclass
class Finding:
    endpoint: str
    connected: bool = False
    detail: str = ""  # why the test failed
    engine: str = ""
    models: list[str] = field(default_factory=list)
    max_model_len: int | None = None
    kv_capacity_tokens: int | None = None
    reuses_prefix: bool | None = None  # None: unknown
    missing_flags: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


async def examine(address: Address) -> Finding:
    """Tests an endpoint through the gateway's transport. Returns no reply text, only figures."""
    finding, transport = Finding(address.url), address.transport()
    try:
        found = await identify(address, api_paths(address.url), partial(_fetch, transport))
        dialect = _describe(found, finding)
        if isinstance(dialect, Cloud):
            finding.advice.append(_CLOUD_UNTRIED)
            return finding
        if dialect.pool_path:
            await _read_settings(transport, dialect.pool_path, finding)
        if dialect.reports_reuse_in and not finding.missing_flags:
            await _try_reuse(transport, found.api_paths[0], dialect, finding)
    except UpstreamError as error:
        if finding.connected:
            finding.advice.append(f"Reuse could not be checked: {error}.")
        else:
            finding.detail = finding.detail or f"It could not be reached: {error}."
    finally:
        await transport.close()
    return finding


async def listed_models(address: Address) -> set[str]:
    """The models that an engine lists. Empty if it does not answer, or is a cloud."""
    transport = address.transport()
    try:
        found = await identify(address, api_paths(address.url), partial(_fetch, transport))
    except UpstreamError:
        return set()
    finally:
        await transport.close()
    return set() if isinstance(found.dialect, Cloud) else set(found.models)


def _describe(found: Identity, finding: Finding) -> Dialect:
    status, dialect, models = found.status, found.dialect, found.models
    needs_no_list = isinstance(dialect, Cloud) and status in (200, *NO_SUCH_PAGE)
    if dialect is None or not (models or needs_no_list):
        unknown = f"It answered /v1/models with status {status}, and listed no model."
        finding.detail = next((why for codes, why in _REFUSALS.items() if status in codes), unknown)
        raise UpstreamError(finding.detail)
    finding.connected, finding.engine, finding.models = True, dialect.name, list(models)
    finding.max_model_len = min(filter(None, models.values()), default=None)
    return dialect


async def _read_settings(transport: Transport, path: str, finding: Finding) -> None:
    _, page = await _fetch(transport, path)
    pool = POOL_READERS[path](page)
    finding.kv_capacity_tokens = pool.capacity_tokens
    windows = (finding.max_model_len, pool.max_input_tokens)
    finding.max_model_len = min(filter(None, windows), default=None)
    if _CACHING_OFF.search(page) and not _NO_CACHE.search(page):
        finding.reuses_prefix = False
        finding.missing_flags.append("--enable-prefix-caching")
        finding.advice.append("Its prefix cache is off. Start it with --enable-prefix-caching.")


async def _try_reuse(transport: Transport, root: str, dialect: Dialect, finding: Finding) -> None:
    """Sends one new prompt twice: some engines leave out a count of zero."""
    words = min(_PROMPT_WORDS, (finding.max_model_len or 2 * _PROMPT_WORDS) // 2)
    message = {"role": "user", "content": secrets.token_hex(4) + " ping" * words}
    request = {"model": finding.models[0], "messages": [message], "max_tokens": 1}
    counts = TokenCounts()
    for _ in range(2):
        status, body = await _fetch(transport, f"{root}/{CHAT}", request)
        if status in (401, 403):  # llama.cpp lists its models to anyone
            finding.connected, finding.detail = False, _REFUSALS[401, 403]
        elif status != 200 and await _is_encoder(transport, root, finding.models[0]):
            finding.advice.append(_ENCODER)
            return
        if status != 200:
            raise UpstreamError(f"it answered a chat request with status {status}")
        counts = reported_in(body).counts()
    if counts.cached is not None:
        finding.reuses_prefix = counts.cached > 0
        if not counts.cached:
            finding.advice.append("It reused nothing of a repeated prompt. Is its cache on?")
    elif flag := dialect.report_flag:
        finding.missing_flags.append(flag)
        finding.advice.append(f"It reports no cached tokens. Start {dialect.title} with {flag}.")
    else:
        finding.advice.append("It reports no cached tokens, so its hit rate will be unknown.")


async def _is_encoder(transport: Transport, root: str, model: str) -> bool:
    for route in (EMBEDDINGS, RERANK):
        status, _ = await _fetch(transport, f"{root}/{route}", {"model": model, **BODIES[route]})
        if status == 200:
            return True
    return False


async def _fetch(transport: Transport, path: str, request: object = None) -> tuple[int, bytes]:
    seconds = PAGE_SECONDS if request is None else PROMPT_SECONDS
    return await transport.fetch(path, request, seconds=seconds, limit=MAX_BYTES)
