"""Pick a sequence's next token from a row of logits: biases, penalties, grammar, then the draw."""

import logging
import math
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from workers.engine.sampling.top_k_top_p import Logits, draw, likeliest, log_total

log = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 or less: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # and this one the prompt's too
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    seed: int | None = None
    top_logprobs: int | None = None  # None: not even the picked token's


@dataclass(frozen=True, slots=True)
class Pick:
    """Log probabilities are the model's own, before any setting has changed them."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    ends: bool = False  # it completes the grammar, so the reply stops after it


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""

    def advance(self, token: int) -> bool:
        """True once nothing more may follow."""


class Sampler:
    """One per sequence, and one draw per token: a seed gives the same text in any batch."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: NDArray[np.int32] | None = None,
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self._sampling = sampling
        seed = sampling.seed
        self._luck = random.random if seed is None else random.Random(seed % 2**64).random
        self._end_tokens = list(end_tokens)
        self._constraint = constraint
        self._picked = 0
        self._biased = np.fromiter(sampling.logit_bias.keys(), np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        penalised = any(penalties) or sampling.repetition_penalty != 1
        self._history = _History(sampling, prompt) if penalised else None

    @property
    def argmax_only(self) -> bool:
        """Whether the next pick is simply the largest logit, so that `take` can stand in."""
        sampling = self._sampling
        edited = self._constraint or self._history or len(self._biased) or self._too_short
        return not edited and sampling.temperature < _GREEDY_BELOW and sampling.top_logprobs is None

    def take(self, token: int) -> Pick:
        self._picked += 1
        return Pick(token)

    def pick(self, logits: Logits) -> Pick | None:
        """Call it once for each token of the reply, in order. It leaves `logits` as they are.

        None if no token can follow: the logits are not numbers, as after an overflow in 16 bits,
        or the grammar has failed. It never raises, since a whole batch is picked in one go.
        """
        try:
            return self._pick(logits)
        except Exception:
            log.exception("A request's sampler failed")
            return None

    def _pick(self, logits: Logits) -> Pick | None:
        sampling = self._sampling
        scores = self._scores(logits)
        token = int(scores.argmax())
        if not math.isfinite(peak := float(scores[token])):
            return None
        if sampling.temperature >= _GREEDY_BELOW:
            token = draw(
                scores,
                peak,
                self._luck(),
                heat=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
            )
        self._picked += 1
        if self._history:
            self._history.add(token)
        ends = self._constraint is not None and self._constraint.advance(token)
        if sampling.top_logprobs is None:
            return Pick(token, ends=ends)
        total, best = log_total(logits), likeliest(logits, sampling.top_logprobs)
        top = tuple((int(each), float(logits[each]) - total) for each in best)
        return Pick(token, float(logits[token]) - total, top, ends)

    @property
    def _too_short(self) -> bool:
        return self._picked < self._sampling.min_tokens

    def _scores(self, logits: Logits) -> Logits:
        if self._constraint:
            scores = np.where(self._constraint.allowed(), logits, np.float32(-np.inf))
        elif self._too_short or self._history or len(self._biased):
            scores = logits.copy()
        else:
            return logits
        scores[self._biased] += self._biases
        if self._history:
            self._history.penalise(scores)
        if self._too_short:
            scores[self._end_tokens] = -np.inf
        return scores


class _History:
    """The distinct tokens so far, so that penalties cost by their number, not the vocabulary's."""

    def __init__(self, sampling: Sampling, prompt: NDArray[np.int32] | None) -> None:
        self._sampling = sampling
        self._tokens = np.empty(0, np.intp)
        if prompt is not None and sampling.repetition_penalty != 1:
            self._tokens = np.unique(prompt).astype(np.intp)
        self._deductions = np.zeros(len(self._tokens), np.float32)
        self._replied: set[int] = set()

    def add(self, token: int) -> None:
        at = int(self._tokens.searchsorted(token))
        if at == len(self._tokens) or self._tokens[at] != token:
            self._tokens = np.insert(self._tokens, at, token)
            self._deductions = np.insert(self._deductions, at, 0)
        self._deductions[at] += self._sampling.frequency_penalty
        if token not in self._replied:
            self._replied.add(token)
            self._deductions[at] += self._sampling.presence_penalty

    def penalise(self, scores: Logits) -> None:
        seen, factor = scores[self._tokens], self._sampling.repetition_penalty
        scores[self._tokens] = np.where(seen > 0, seen / factor, seen * factor) - self._deductions
