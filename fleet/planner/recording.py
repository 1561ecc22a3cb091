"""Writes recent traffic as a Mooncake trace: lengths, times and numbered blocks, and no more."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice

import msgspec

from fleet.live.traffic import SentRequest
from fleet.planner.sharing import Prompt, counted, link

MAX_BLOCKS = 2_000_000
_BLOCK_SIZES = [1 << power for power in range(10)]
_MAX_BLOCKS_PER_REQUEST = 512  # on average; more would slow a plan and add nothing


def fitting_block_tokens(traffic: Sequence[SentRequest]) -> int:
    """The smallest block size that is affordable, since only whole blocks are shared."""
    tokens = sum(each.tokens + each.reply_tokens for each in counted(traffic))
    wanted = tokens / min(MAX_BLOCKS - len(traffic), _MAX_BLOCKS_PER_REQUEST * len(traffic))
    return next((size for size in _BLOCK_SIZES if size >= wanted), _BLOCK_SIZES[-1])


def as_trace(traffic: Sequence[SentRequest], block_tokens: int) -> bytes:
    """A trace of the newest requests that fit in MAX_BLOCKS. `traffic` is oldest first."""
    prompts = counted(traffic)
    blocks = ((each.tokens + each.reply_tokens) // block_tokens + 1 for each in reversed(prompts))
    fitting = sum(total <= MAX_BLOCKS for total in accumulate(blocks))
    del prompts[: len(prompts) - fitting]
    link(prompts)
    return b"".join(msgspec.json.encode(line) + b"\n" for line in _lines(prompts, block_tokens))


def _lines(prompts: Sequence[Prompt], block_tokens: int) -> Iterator[dict[str, object]]:
    """Blocks, sessions and engines are numbered, so that no hash or name leaves the fleet."""
    block_numbers, session_numbers = count(), count()
    blocks: dict[Prompt | None, list[int]] = {None: []}  # of each prompt and its reply
    engines: dict[str, int] = {}
    sessions: dict[Prompt | None, int] = {}
    for prompt in prompts:
        sent, in_prompt = prompt.sent, -(-prompt.tokens // block_tokens)
        kept = prompt.tokens + max(0, prompt.reply_tokens - 1)  # the last token has no KV
        in_all = -(-kept // block_tokens) if sent.hashes else 0
        is_same = prompt.repeats_parent and prompt.shared_tokens >= prompt.tokens - 1
        ids = blocks[prompt.parent][
            : in_prompt if is_same else prompt.shared_tokens // block_tokens
        ]
        blocks[prompt] = ids = [*ids, *islice(block_numbers, in_all - len(ids))]
        sessions[prompt] = sessions[prompt.parent] if prompt.is_next_turn else next(session_numbers)
        yield {
            "timestamp": round(1000 * (sent.at - prompts[0].sent.at)),
            "input_length": prompt.tokens,
            "output_length": prompt.reply_tokens,
            "hash_ids": ids[:in_prompt],
            "output_ids": ids[in_prompt:],
            "engine": engines.setdefault(sent.endpoint, len(engines)),
            "duration_ms": max(0, int(1000 * (sent.ended_at - sent.at))),
            "precached_length": prompt.precached_tokens,
            "protected_length": prompt.protected_tokens,
            "session": sessions[prompt],
        }
