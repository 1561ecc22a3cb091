"""What `sample` takes and gives. It keeps no state, so a draw may be repeated or thrown away."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ace_kernels.batch import Indices
from ace_kernels.sampling.top_k_top_p import Logits

GREEDY_BELOW = 1e-5  # A lower temperature takes the likeliest token.
NO_TOKEN = -1  # The logits are not numbers, as after an overflow, or no token is allowed.
DISCARDED = -2  # The row follows a draft token that was not the one sampled.

# One for each row of logits whose rules are `masked`. Bit t % 32 of word t // 32 allows token t.
Masks = NDArray[np.int32]

_keys = itertools.count()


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


class Rules:
    """All that stays the same from one of a sequence's tokens to the next."""

    def __init__(
        self, params: SamplingParams, end_tokens: Collection[int] = (), *, masked: bool = False
    ) -> None:
        self.key = next(_keys)  # A device keeps its copy of the rules under this.
        self.params = params
        self.masked = masked
        self.end_tokens = np.fromiter(end_tokens if params.min_tokens else (), np.int32)
        self.biased = np.fromiter(params.logit_bias.keys(), np.int32)
        self.biases = np.fromiter(params.logit_bias.values(), np.float32)
        self.penalised = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )


@dataclass(slots=True)
class Draw:
    """One sequence's rows of logits. Row i gives the token after `latest[i]`."""

    rules: Rules
    earlier: Indices  # The sequence up to `latest`.
    latest: Indices  # The sequence's last token, and then a draft, if there is one.
    outputs: int  # How many tokens, up to and with `latest[0]`, are not of the prompt.
    uniforms: Sequence[float]  # For each row, a random number in [0, 1).


class LogProbabilities(NamedTuple):
    """The model's own, before any sampling setting."""

    sampled: float
    top: tuple[tuple[int, float], ...]  # The likeliest tokens, best first.


class Samples(NamedTuple):
    tokens: list[int]  # For each row: a token, NO_TOKEN or DISCARDED.
    logprobs: dict[int, LogProbabilities]  # By row, where the rules ask for them.
    logits: dict[int, Logits]  # The rows that the caller asked to keep.
