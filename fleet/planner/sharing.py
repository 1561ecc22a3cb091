"""Works out how many tokens each recorded request shares with an earlier one.

Hashes tell which earlier request that is, but only an engine counts tokens. A request that lost
nothing shares exactly its `cached_tokens`. For one that did, the count comes from the other
requests that the engines counted up to the same segment, or near it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import numpy as np

from fleet.live.traffic import SentRequest

# Reuse past this many times the end of the first new segment did not come from the parent.
_ESTIMATE_MARGIN = 1.5


@dataclass(eq=False)
class Prompt:
    sent: SentRequest
    tokens: int
    reply_tokens: int
    parent: "Prompt | None" = None  # the latest earlier one with the longest common prefix
    common_segments: int = 0
    shared_tokens: int = 0  # with the parent's prompt and reply
    precached_tokens: int = 0  # reused from a request that was not recorded
    protected_tokens: int = 0

    @property
    def hashes(self) -> memoryview:
        return memoryview(self.sent.hashes).cast("q")

    @property
    def repeats_parent(self) -> bool:
        """Whether it holds all of its parent's prompt."""
        return self.parent is not None and self.common_segments == len(self.parent.sent.tokens) // 8

    @property
    def is_next_turn(self) -> bool:
        return self.repeats_parent and self.common_segments < len(self.hashes)


def counted(traffic: Sequence[SentRequest]) -> list[Prompt]:
    """Each request with its own counts. One with none gets an estimate, scaled as the others'."""
    ratios = [sent.prompt_tokens / _estimate(sent) for sent in traffic if sent.prompt_tokens]
    scale = median(ratios or [1.0])
    return [
        Prompt(
            sent, sent.prompt_tokens or round(scale * _estimate(sent)), sent.completion_tokens or 0
        )
        for sent in traffic
    ]


def link(prompts: Sequence[Prompt]) -> None:
    """Sets the parent of each prompt, and what they share. The prompts are in order of time."""
    _find_parents(prompts)
    whole = [each for each in prompts if not each.sent.lost_prefix and _fits_parent(each)]
    for prompt in whole:
        prompt.shared_tokens = prompt.sent.cached_tokens or 0
    positions, reply_share = _positions(prompts, whole), _reply_share(whole)
    for prompt in set(prompts).difference(whole):
        prompt.shared_tokens = _estimate_shared(prompt, positions, reply_share)
        if _fits_parent(prompt):
            prompt.shared_tokens = max(prompt.shared_tokens, prompt.sent.cached_tokens or 0)
        else:
            prompt.precached_tokens = prompt.sent.cached_tokens or 0
    static_tokens: dict[int, int] = {}  # a static prefix has one length in all its prompts
    for prompt in prompts:
        if segments := prompt.sent.protected_segments:
            last = prompt.hashes[segments - 1]
            if last not in static_tokens:
                static_tokens[last] = round(_position(prompt, segments, positions))
            prompt.protected_tokens = static_tokens[last]


def _estimate(sent: SentRequest) -> int:
    return max(1, sum(memoryview(sent.tokens).cast("q")))


def _find_parents(prompts: Sequence[Prompt]) -> None:
    """With no segment in common, the last prompt is the parent: a template's header is shared.

    A prompt from before a flush or a restart is no parent, so that the replay begins cold too.
    """
    wiped_until: dict[str, float] = defaultdict(lambda: -math.inf)
    latest: dict[int, Prompt] = {}
    last: dict[str, Prompt] = {}
    for prompt in prompts:
        if hashes := prompt.hashes.tolist():
            name = prompt.sent.destination
            times = [latest[segment].sent.at for segment in hashes if segment in latest]
            if prompt.sent.after_wipe and times:
                wiped_until[name] = max(wiped_until[name], times[-1])
            common = sum(at > wiped_until[name] for at in times)
            prompt.common_segments = common
            prompt.parent = latest[hashes[common - 1]] if common else last.get(prompt.sent.endpoint)
            latest.update(dict.fromkeys(hashes, prompt))
            last[prompt.sent.endpoint] = prompt


def _fits_parent(prompt: Prompt) -> bool:
    """Whether the parent can account for all that the engine reused."""
    parent, cached = prompt.parent, prompt.sent.cached_tokens or 0
    if parent is None:
        return not cached
    sizes = memoryview(prompt.sent.tokens).cast("q")
    reachable = sum(sizes[: prompt.common_segments + 1]) * prompt.tokens / _estimate(prompt.sent)
    return cached <= min(parent.tokens + parent.reply_tokens, _ESTIMATE_MARGIN * reachable)


def _positions(prompts: Sequence[Prompt], whole: Sequence[Prompt]) -> dict[int, int]:
    """By hash, the tokens up to each segment's end that an engine has counted."""
    positions: dict[int, int] = {}
    for prompt in sorted(whole, key=lambda each: -each.shared_tokens):  # the least is kept
        if prompt.common_segments:
            positions[prompt.hashes[prompt.common_segments - 1]] = prompt.shared_tokens
    for prompt in prompts:
        if len(prompt.sent.hashes) == len(prompt.sent.tokens):
            positions[prompt.hashes[-1]] = prompt.tokens
    return positions


def _reply_share(whole: Sequence[Prompt]) -> float:
    """How much of a reply the next turn reuses. It is 0 if clients or the template rewrite it."""
    turns = [(each, each.parent) for each in whole if each.parent and each.is_next_turn]
    reused = sum(max(0, each.shared_tokens - parent.tokens) for each, parent in turns)
    return reused / max(1, sum(parent.reply_tokens for _, parent in turns))


def _estimate_shared(prompt: Prompt, positions: dict[int, int], reply_share: float) -> int:
    if not (prompt.parent and prompt.common_segments):
        return 0
    reply = reply_share * prompt.parent.reply_tokens if prompt.is_next_turn else 0
    return min(round(_position(prompt, prompt.common_segments, positions) + reply), prompt.tokens)


def _position(prompt: Prompt, segments: int, positions: dict[int, int]) -> float:
    """The tokens in its first segments, interpolated between the positions that are known."""
    ends = list(accumulate(memoryview(prompt.sent.tokens).cast("q")))
    along = zip(ends, prompt.hashes, strict=False)
    known = {0: 0} | {end: positions[segment] for end, segment in along if segment in positions}
    known[ends[-1]] = prompt.tokens
    return float(np.interp(ends[segments - 1], list(known), list(known.values())))
