"""One request as the scheduler sees it: tokens so far, and how many of them have KV."""

from typing import Literal

import numpy as np

from workers.engine.cache.prefix_cache import Tokens
from workers.engine.cache.scope import Scope
from workers.engine.sampling import Sampler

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
    ) -> None:
        self.sampler = sampler
        self.scope = scope
        self.prompt_tokens = self.length = len(prompt)
        self.computed = 0
        self.cached_tokens = 0  # as found at first admission: resuming is not a hit
        self.admitted_before = False
        self.prefix_recurs = False  # its static prefix was sent before, and earns protection
        self._end_tokens = end_tokens
        self._buffer = np.empty(len(prompt) + max_tokens, np.int32)
        self._buffer[: len(prompt)] = prompt

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def pending(self) -> int:
        """The tokens to compute before the next can be sampled. One, while decoding."""
        return self.length - self.computed

    def append(self, token: int) -> FinishReason | None:
        self._buffer[self.length] = token
        self.length += 1
        if token in self._end_tokens:
            return "stop"
        return "length" if self.length == len(self._buffer) else None
