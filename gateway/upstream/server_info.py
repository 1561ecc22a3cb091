"""Reads what an engine says of itself, in /v1/models, /metrics, /server_info and /props."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from gateway.upstream.token_counts import MAX_COUNT

MAX_MODELS = 200
_LITELLM_CREATED = 1677610602  # the date that LiteLLM gives every model, with the owner "openai"

_SAMPLE = rb"(?:\{.*\})? (\d+(?:\.\d+)?(?:e\+?\d+)?)"  # what follows a metric's name
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{.*", re.MULTILINE)
_POOL_TOKENS = re.compile(rb'\bkv_cache_size_tokens="(\d{1,12})"')
_BLOCK_SIZE = re.compile(rb'\bblock_size="(\d{1,6})"')
_BLOCKS = re.compile(rb'\bnum_gpu_blocks="(\d{1,9})"')


class Listing(NamedTuple):
    owners: list[str]
    models: dict[str, int | None]  # each with its window
    adapters: dict[str, str]  # those of `models` that are LoRA adapters, each with its base model


class Metrics(NamedTuple):
    started: float | None  # by the engine's clock
    progress: float | None  # the sum of its counters of work


class Pool(NamedTuple):
    """An engine's KV cache."""

    capacity_tokens: int | None = None
    max_input_tokens: int | None = None  # less than the model's window if the pool is small
    slots: int | None = None  # the most requests that it runs at once


class _SglangInfo(msgspec.Struct):
    max_total_num_tokens: int  # of each data-parallel rank
    max_req_input_len: int
    dp_size: int = 1


class _LlamaCppProps(msgspec.Struct):
    total_slots: int


def read_listing(body: bytes) -> Listing:
    listing = Listing([], {}, {})
    try:
        cards = msgspec.json.decode(body, type=dict[str, Any]).get("data")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return listing
    for card in cards[:MAX_MODELS] if isinstance(cards, list) else ():
        if isinstance(card, dict) and isinstance(card.get("id"), str):
            listing.owners.append(_owner(card))
            listing.models[card["id"][:256]] = _window(card)
            if isinstance(card.get("parent"), str) and card["parent"] not in ("", card["id"]):
                listing.adapters[card["id"][:256]] = card["parent"][:256]
    return listing


def read_metrics(body: bytes, progress_counters: Iterable[str]) -> Metrics:
    started = _samples(body, "process_start_time_seconds")
    counts = [count for name in progress_counters for count in _samples(body, name)]
    return Metrics(started[0] if started else None, sum(counts) if counts else None)


def _owner(card: dict[str, Any]) -> str:
    """TGI gives its model's name as the owner, and Ollama the namespace of `namespace/name:tag`."""
    model, owned_by = card["id"], str(card.get("owned_by"))
    match card:
        case {"type": "model", "display_name": _}:
            return "anthropic"
        case {"canonical_slug": _, "pricing": _}:
            return "openrouter"
    if card.get("created") == _LITELLM_CREATED and not model.startswith("gpt-3.5"):
        return "litellm"
    if owned_by == model and "/" in model:
        return "tgi"
    *namespace, name = model.split("/")
    return "ollama" if owned_by in namespace and ":" in name else owned_by


def _samples(body: bytes, name: str) -> list[float]:
    return [float(each) for each in re.findall(b"\n" + name.encode() + _SAMPLE, b"\n" + body)]


def _vllm_pool(metrics: bytes) -> Pool:
    """Blocks times their size is wrong for hybrid models, but is all that older releases give."""
    ranks = b"\n".join(_CACHE_CONFIG.findall(metrics))  # a line for each data-parallel rank
    if sizes := _POOL_TOKENS.findall(ranks):
        return Pool(sum(map(int, sizes)))
    size, blocks = _BLOCK_SIZE.search(ranks), _BLOCKS.search(ranks)  # already the ranks' sum
    if not (size and blocks) or int(blocks[1]) <= 1:  # an encoder has only vLLM's null block
        return Pool()
    return Pool(int(size[1]) * int(blocks[1]))


def _sglang_pool(server_info: bytes) -> Pool:
    try:
        info = msgspec.json.decode(server_info, type=_SglangInfo)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Pool()
    return Pool(_count(info.max_total_num_tokens * info.dp_size), _count(info.max_req_input_len))


def _llama_cpp_pool(props: bytes) -> Pool:
    try:
        return Pool(slots=_count(msgspec.json.decode(props, type=_LlamaCppProps).total_slots))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Pool()


POOL_READERS: dict[str, Callable[[bytes], Pool]] = {
    "/metrics": _vllm_pool,
    "/server_info": _sglang_pool,
    "/props": _llama_cpp_pool,
}


def _count(tokens: int) -> int | None:
    return tokens if 0 < tokens <= MAX_COUNT else None


def _window(card: dict[str, Any]) -> int | None:
    match card:
        case {"max_model_len": int(window)} | {"meta": {"n_ctx": int(window)}}:
            return _count(window)
    return None
