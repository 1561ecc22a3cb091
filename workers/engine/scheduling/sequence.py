"""One reply as the scheduler sees it: tokens so far, and how many of them have KV."""

from typing import Literal, Self

import numpy as np

from workers.engine.cache.prefix_cache import Tokens
from workers.engine.cache.scope import Scope
from workers.engine.sampling.sampler import Pick, Sampler
from workers.engine.sampling.top_k_top_p import Logits
from workers.engine.scheduling.drafts import Drafter

FinishReason = Literal["stop", "length"]


class Sequence:
    def __init__(
        self,
        prompt: Tokens,
        *,
        max_tokens: int,
        end_tokens: frozenset[int],
        sampler: Sampler,
        scope: Scope,
        twin_of: Self | None = None,
    ) -> None:
        self.sampler = sampler
        self.scope = scope
        self.drafter = Drafter()
        self.twin_of = twin_of  # another reply to the same prompt, whose prefill this one shares
        self.twins: list[Sequence] = []  # those that wait for this one's first token
        self.prompt_tokens = self.length = len(prompt)
        self.longest = len(prompt) + max_tokens
        self.computed = 0
        self.cached_tokens = 0  # as found at first admission: resuming is not a hit
        self.counted = False
        self.first_logits: Logits | None = None  # known beforehand, for an exact repeat
        self.first_pick: Pick | None = None  # made from those on arrival
        self.ended = False
        self._end_tokens = end_tokens
        self._buffer = np.empty(self.longest, np.int32)
        self._buffer[: len(prompt)] = prompt

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def replied(self) -> int:
        return self.length - self.prompt_tokens

    @property
    def pending(self) -> int:
        """The tokens to compute before the next can be sampled. One, while decoding."""
        return self.length - self.computed

    @property
    def keeps_prompt(self) -> bool:
        return self.scope.limit >= self.prompt_tokens

    @property
    def ends_at_once(self) -> bool:
        """Then `first_pick` waits for admission, or the cache would never learn of the hit."""
        pick = self.first_pick
        return pick is None or self.stops_at(pick) or self.longest == self.prompt_tokens + 1

    def stops_at(self, pick: Pick) -> bool:
        return pick.ends or pick.token in self._end_tokens

    def append(self, pick: Pick) -> FinishReason | None:
        self._buffer[self.length] = pick.token
        self.length += 1
        if self.stops_at(pick):
            return "stop"
        return "length" if self.length == self.longest else None
