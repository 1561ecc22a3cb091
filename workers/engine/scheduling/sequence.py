"""One reply as the scheduler sees it: tokens so far, and how many of them have KV."""

from typing import Literal, Self

import numpy as np

from ace_kernels import Chunk
from ace_kernels.sampling import Draw, Logits, sample
from bus.cache import Flow
from workers.engine.cache.prefix_cache import Tokens
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.sampling.sampler import SampledToken, Sampler, empty_masks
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
        # What those two will be, if every step that has been launched goes as expected.
        self.scheduled_length = self.length
        self.num_scheduled_tokens = 0
        self.cached_tokens = 0  # set at first admission: resuming after preemption is no hit
        self.in_stats = False
        self.ended = False
        self._end_tokens = end_tokens
        self._buffer = np.empty(self.max_length, np.int32)
        self._buffer[: len(prompt)] = prompt

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def computed_tokens(self) -> Tokens:
        return self._buffer[: self.num_computed_tokens]

    @property
    def num_output_tokens(self) -> int:
        return self.length - self.prompt_tokens

    @property
    def pending(self) -> int:
        """The tokens to schedule before the next can be sampled. One, while decoding."""
        return self.scheduled_length - self.num_scheduled_tokens

    @property
    def keeps_prompt(self) -> bool:
        return self.reuse.limit >= self.prompt_tokens

    def resume_at(self, num_computed_tokens: int) -> None:
        """Schedules from there on, whatever has been launched."""
        self.num_scheduled_tokens = self.num_computed_tokens = num_computed_tokens
        self.scheduled_length = self.length

    def schedule(self, end: int, draft: Tokens | None = None) -> Tokens:
        """Takes the next tokens up to `end`, and then the draft, for a chunk of their own.

        One that the running step has yet to sample has no meaning until the runner fills it in.
        """
        start, samples = self.num_scheduled_tokens, end == self.scheduled_length
        if draft is not None:
            self._buffer[end : end + len(draft)] = draft  # where penalties will look for it
            end += len(draft)
        self.num_scheduled_tokens = end
        if samples:
            self.scheduled_length = end + 1
        return self._buffer[start:end].copy()

    def draw(self, chunk: Chunk) -> Draw:
        last = chunk.end - chunk.logits
        latest = chunk.tokens if last == chunk.start else chunk.tokens[-chunk.logits :]
        return self.sampler.draw(self._buffer[:last], latest, last + 1 - self.prompt_tokens)

    def sample_from(self, logits: Logits) -> SampledToken | None:
        """Samples the next token on the host, from logits that another sequence's step gave."""
        sampler, masks = self.sampler, None
        if sampler.rules.masked:
            sampler.fill_masks(masks := empty_masks(1, len(logits)), [])
        draw = sampler.draw(self.tokens[:-1], self.tokens[-1:], self.num_output_tokens)
        return sampler.take(sample(logits[None], [draw], masks), 0)

    def stops_at(self, sampled: SampledToken) -> bool:
        return sampled.ends or sampled.token in self._end_tokens

    def append(self, sampled: SampledToken) -> FinishReason | None:
        self._buffer[self.length] = sampled.token
        self.length += 1
        if self.scheduled_length < self.length:
            self.scheduled_length = self.length
        if self.stops_at(sampled):
            return "stop"
        return "length" if self.length == self.max_length else None
