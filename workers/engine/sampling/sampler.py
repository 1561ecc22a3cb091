"""What sampling remembers of one sequence: its rules, its random numbers and its grammar."""

import logging
import random
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from ace_kernels.batch import Indices
from ace_kernels.sampling import Draw, Masks, Rules, Samples, SamplingParams

__all__ = ["SampledToken", "Sampler", "SamplingParams", "empty_masks"]

log = logging.getLogger(__name__)


class SampledToken(NamedTuple):
    """One output token. Its log probabilities are the model's, before any sampling setting."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    ends: bool = False  # the token completes the grammar, so the reply stops after it


class Constraint(Protocol):
    def masks(self, draft: list[int]) -> Iterable[Indices]:
        """A bit for each token that may come next; then the same after each token of the draft."""

    def advance(self, token: int) -> bool:
        """Consumes a token. True once nothing more may follow."""


class Sampler:
    """A reply's nth token always gets its nth random number, whatever the batch or the drafts.

    A grammar that fails gives no token, and never raises, so that it spares the rest of its batch.
    """

    def __init__(
        self,
        params: SamplingParams,
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.rules = Rules(params, end_tokens, masked=constraint is not None)
        seed = params.seed
        self._random = random.random if seed is None else random.Random(seed % 2**64).random
        self._uniforms: list[float] = []
        self._constraint = constraint

    def draw(self, earlier: Indices, latest: Indices, outputs: int) -> Draw:
        """Asks for the token after each of `latest`. A draw may be thrown away and made again."""
        end = outputs + len(latest)
        while len(self._uniforms) < end:
            self._uniforms.append(self._random())
        return Draw(self.rules, earlier, latest, outputs, self._uniforms[outputs:end])

    def fill_masks(self, masks: Masks, draft: list[int]) -> None:
        """Fills `empty_masks`, one for each row of a draw. Every earlier token has been taken."""
        assert self._constraint
        try:
            for row, mask in zip(masks, self._constraint.masks(draft), strict=False):
                row[:] = mask[: len(row)]
        except Exception:
            log.exception("A request's grammar failed")

    def take(self, samples: Samples, row: int) -> SampledToken | None:
        """Makes that row's token the reply's next. None if the row has no token."""
        token, ends = samples.tokens[row], False
        if token < 0:
            log.error("A request got no token: its logits are not numbers, or none is allowed")
            return None
        if self._constraint:
            try:
                ends = self._constraint.advance(token)
            except Exception:
                log.exception("A request's grammar failed")
                return None
        logprob, top = samples.logprobs.get(row, (None, ()))
        return SampledToken(token, logprob, top, ends)


def empty_masks(rows: int, vocab_size: int) -> Masks:
    """Masks that allow no token."""
    return np.zeros((rows, -(-vocab_size // 32)), np.int32)
