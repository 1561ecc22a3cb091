"""Reads what an engine says of itself, in /v1/models and /metrics."""

import re
from typing import Any, NamedTuple

import msgspec

from gateway.upstream.token_counts import MAX_COUNT

MAX_MODELS = 200

_STARTED = re.compile(rb"^process_start_time_seconds (\d+(?:\.\d+)?(?:e\+?\d+)?)", re.MULTILINE)
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{.*", re.MULTILINE)
_BLOCK_SIZE = re.compile(rb'\bblock_size="(\d{1,6})"')
_BLOCKS = re.compile(rb'\bnum_gpu_blocks="(\d{1,9})"')


class Listing(NamedTuple):
    owners: list[str]
    models: dict[str, int | None]  # each with its window


class Metrics(NamedTuple):
    started: float | None  # by the engine's clock
    capacity_tokens: int | None


def read_listing(body: bytes) -> Listing:
    listing = Listing([], {})
    try:
        cards = msgspec.json.decode(body, type=dict[str, Any]).get("data")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return listing
    for card in cards[:MAX_MODELS] if isinstance(cards, list) else ():
        if isinstance(card, dict) and isinstance(card.get("id"), str):
            listing.owners.append(str(card.get("owned_by")))
            listing.models[card["id"][:256]] = _window(card)
    return listing


def read_metrics(body: bytes) -> Metrics:
    started = _STARTED.search(body)
    capacity = None
    for line in _CACHE_CONFIG.findall(body):  # one for each data-parallel rank
        if (size := _BLOCK_SIZE.search(line)) and (blocks := _BLOCKS.search(line)):
            capacity = (capacity or 0) + int(size[1]) * int(blocks[1])
    return Metrics(float(started[1]) if started else None, capacity)


def _window(card: dict[str, Any]) -> int | None:
    match card:
        case {"max_model_len": int(window)} | {"meta": {"n_ctx": int(window)}}:
            return window if 0 < window <= MAX_COUNT else None
    return None
