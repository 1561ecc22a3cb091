"""Writes recent traffic as a Mooncake trace: lengths, times and numbered blocks, and no more."""

from collections.abc import Sequence
from statistics import fmean, median

import msgspec
import numpy as np
from numpy.typing import NDArray

from fleet.live.traffic import SentRequest

MAX_BLOCKS = 2_000_000
_BLOCK_SIZES = (16, 32, 64, 128, 256, 512)
_BLOCKS_PER_PROMPT = 32
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15  # spreads a block's position over all 64 bits


def fitting_block_tokens(traffic: Sequence[SentRequest]) -> int:
    """Picks a block size. Only whole blocks are shared, so short prompts need small ones."""
    wanted = fmean(sent.prompt_tokens for sent in traffic) / _BLOCKS_PER_PROMPT
    return next((size for size in _BLOCK_SIZES if size >= wanted), _BLOCK_SIZES[-1])


def as_trace(traffic: Sequence[SentRequest], block_tokens: int) -> bytes:
    """A trace of the newest requests that fit in MAX_BLOCKS."""
    traffic = sorted((sent for sent in traffic if sent.hashes), key=lambda sent: sent.at)
    if not traffic:
        return b""
    scale = _tokens_per_estimate(traffic)
    prompts: list[tuple[SentRequest, int, NDArray[np.int64]]] = []
    room = MAX_BLOCKS
    for sent in reversed(traffic):
        ends = np.ceil(np.frombuffer(sent.tokens, "<i8").cumsum() * scale)
        length = int(ends[-1])
        room = room - length // block_tokens - 1
        if room < 0:
            break
        prompts.append((sent, length, _blocks(sent, ends, block_tokens)))
    return _encode(prompts[::-1])


def _tokens_per_estimate(traffic: Sequence[SentRequest]) -> float:
    """Real tokens per estimated token. One ratio for all keeps a shared prefix at one length."""
    ratios = (
        sent.prompt_tokens / max(1, int(np.frombuffer(sent.tokens, "<i8").sum()))
        for sent in traffic
    )
    return median(ratios) or 1.0


def _blocks(
    sent: SentRequest, segment_ends: NDArray[np.float64], block_tokens: int
) -> NDArray[np.int64]:
    """A block is named by its position, and by the segment that holds its last token."""
    length = int(segment_ends[-1])
    positions = np.arange(-(-length // block_tokens))
    block_ends = np.minimum((positions + 1) * block_tokens, length)
    hashes = np.frombuffer(sent.hashes, "<i8")[segment_ends.searchsorted(block_ends)]
    return np.asarray(hashes + positions * _HASH_MULTIPLIER, np.int64)


def _encode(prompts: Sequence[tuple[SentRequest, int, NDArray[np.int64]]]) -> bytes:
    numbers: dict[int, int] = {}  # in order of first sight, so that no hash leaves the fleet
    lines = (
        {
            "timestamp": round(1000 * (sent.at - prompts[0][0].at)),
            "input_length": length,
            "output_length": sent.completion_tokens or 0,
            "hash_ids": [numbers.setdefault(block, len(numbers)) for block in blocks.tolist()],
        }
        for sent, length, blocks in prompts
    )
    return b"".join(msgspec.json.encode(line) + b"\n" for line in lines)
