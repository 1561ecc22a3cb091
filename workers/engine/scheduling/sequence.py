"""One reply as the scheduler sees it: tokens so far, and how many of them have KV."""

from typing import Literal, Self

import numpy as np

from ace_kernels.sampling.top_k_top_p import Logits
from bus.cache import Flow
from workers.engine.cache.prefix_cache import Tokens
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.sampling.sampler import SampledToken, Sampler
from workers.engine.scheduling.proposer import DraftProposer

FinishReason = Literal["stop", "length"]


class Sequence:
    def __init__(
        self,
        prompt: Tokens,
        *,
        max_tokens: int,
        end_tokens: frozenset[int],
        sampler: Sampler,
        reuse: ReuseLimits,
        flow: Flow,
        parent: Self | None = None,
    ) -> None:
        self.sampler = sampler
        self.reuse = reuse
        self.flow = flow
        self.proposer = DraftProposer()
        self.parent = parent  # another choice of the same request, whose prefill this one shares
        self.forks: list[Sequence] = []  # the choices that wait for this one's prefill
        self.prompt_tokens = self.length = len(prompt)
        self.max_length = len(prompt) + max_tokens
        self.num_computed_tokens = 0
        self.cached_tokens = 0  # set at first admission: resuming after preemption is no hit
        self.in_stats = False
        self.first_logits: Logits | None = None  # from the logits cache, for a repeated prompt
        self.first_token: SampledToken | None = None  # sampled from those logits on arrival
        self.ended = False
        self._end_tokens = end_tokens
        self._buffer = np.empty(self.max_length, np.int32)
        self._buffer[: len(prompt)] = prompt

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def num_output_tokens(self) -> int:
        return self.length - self.prompt_tokens

    @property
    def pending(self) -> int:
        """The tokens to compute before the next can be sampled. One, while decoding."""
        return self.length - self.num_computed_tokens

    @property
    def keeps_prompt(self) -> bool:
        return self.reuse.limit >= self.prompt_tokens

    @property
    def first_token_is_last(self) -> bool:
        """Whether the first token also ends the reply. If so, it is sent only after admission,
        so that the hit is recorded."""
        sampled = self.first_token
        return (
            sampled is None or self.stops_at(sampled) or self.max_length == self.prompt_tokens + 1
        )

    def stops_at(self, sampled: SampledToken) -> bool:
        return sampled.ends or sampled.token in self._end_tokens

    def append(self, sampled: SampledToken) -> FinishReason | None:
        self._buffer[self.length] = sampled.token
        self.length += 1
        if self.stops_at(sampled):
            return "stop"
        return "length" if self.length == self.max_length else None
