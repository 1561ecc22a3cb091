"""Sample a sequence's next token from a row of logits, after biases, penalties and grammar."""

import logging
import math
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ace_kernels.sampling.top_k_top_p import Logits, logsumexp, sample_token, top_tokens

log = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0  # 0 or less: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # presence and frequency count the output tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # repetition counts the prompt's tokens too
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    seed: int | None = None
    top_logprobs: int | None = None  # None: no log probabilities at all


@dataclass(frozen=True, slots=True)
class SampledToken:
    """One output token. Its log probabilities are the model's, before any sampling setting."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    ends: bool = False  # the token completes the grammar, so the reply stops after it


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""

    def advance(self, token: int) -> bool:
        """Consumes a token. True once nothing more may follow."""


class Sampler:
    """One sequence's sampler. It uses one random number per token, whatever the batch."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: NDArray[np.int32] | None = None,
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self._params = params
        seed = params.seed
        self._uniform = random.random if seed is None else random.Random(seed % 2**64).random
        self._end_tokens = list(end_tokens)
        self._constraint = constraint
        self._num_sampled = 0
        self._biased = np.fromiter(params.logit_bias.keys(), np.intp)
        self._biases = np.fromiter(params.logit_bias.values(), np.float32)
        penalties = params.presence_penalty, params.frequency_penalty
        penalised = any(penalties) or params.repetition_penalty != 1
        self._penalties = _Penalties(params, prompt) if penalised else None

    @property
    def argmax_only(self) -> bool:
        """Whether the next token is simply the largest logit, so that `take` can be used."""
        params = self._params
        edited = self._constraint or self._penalties or len(self._biased) or self._below_min_tokens
        return not edited and params.temperature < _GREEDY_BELOW and params.top_logprobs is None

    def take(self, token: int) -> SampledToken:
        self._num_sampled += 1
        return SampledToken(token)

    def sampled(self, logits: Logits) -> SampledToken | None:
        """Samples the next token, leaving `logits` unchanged. Call it once per token, in order.

        None if no token can follow: the logits are not numbers, as after an overflow in 16 bits,
        or the grammar has failed. It never raises, so one request cannot fail its whole batch.
        """
        try:
            return self._sample(logits)
        except Exception:
            log.exception("A request's sampler failed")
            return None

    def _sample(self, logits: Logits) -> SampledToken | None:
        params = self._params
        scores = self._scores(logits)
        token = int(scores.argmax())
        max_logit = float(scores[token])
        if not math.isfinite(max_logit):
            return None
        if params.temperature >= _GREEDY_BELOW:
            token = sample_token(
                scores,
                max_logit,
                self._uniform(),
                temperature=params.temperature,
                top_k=params.top_k,
                top_p=params.top_p,
                min_p=params.min_p,
            )
        self._num_sampled += 1
        if self._penalties:
            self._penalties.add(token)
        ends = self._constraint is not None and self._constraint.advance(token)
        if params.top_logprobs is None:
            return SampledToken(token, ends=ends)
        total, best = logsumexp(logits), top_tokens(logits, params.top_logprobs)
        top = tuple((int(each), float(logits[each]) - total) for each in best)
        return SampledToken(token, float(logits[token]) - total, top, ends)

    @property
    def _below_min_tokens(self) -> bool:
        return self._num_sampled < self._params.min_tokens

    def _scores(self, logits: Logits) -> Logits:
        if self._constraint:
            scores = np.where(self._constraint.allowed(), logits, np.float32(-np.inf))
        elif self._below_min_tokens or self._penalties or len(self._biased):
            scores = logits.copy()
        else:
            return logits
        scores[self._biased] += self._biases
        if self._penalties:
            self._penalties.penalise(scores)
        if self._below_min_tokens:
            scores[self._end_tokens] = -np.inf
        return scores


class _Penalties:
    """The distinct tokens so far, so that penalties cost by their number, not the vocabulary's."""

    def __init__(self, params: SamplingParams, prompt: NDArray[np.int32] | None) -> None:
        self._params = params
        self._tokens = np.empty(0, np.intp)
        if prompt is not None and params.repetition_penalty != 1:
            self._tokens = np.unique(prompt).astype(np.intp)
        self._deductions = np.zeros(len(self._tokens), np.float32)
        self._generated: set[int] = set()

    def add(self, token: int) -> None:
        at = int(self._tokens.searchsorted(token))
        if at == len(self._tokens) or self._tokens[at] != token:
            self._tokens = np.insert(self._tokens, at, token)
            self._deductions = np.insert(self._deductions, at, 0)
        self._deductions[at] += self._params.frequency_penalty
        if token not in self._generated:
            self._generated.add(token)
            self._deductions[at] += self._params.presence_penalty

    def penalise(self, scores: Logits) -> None:
        seen, factor = scores[self._tokens], self._params.repetition_penalty
        scores[self._tokens] = np.where(seen > 0, seen / factor, seen * factor) - self._deductions
