"""Pick the next token from a row of logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 or less: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None


class Sampler:
    """One per request, and one draw per token: a seed gives the same text in any batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(
            None if sampling.seed is None else sampling.seed % 2**64
        )

    def pick(self, logits: NDArray[np.float32]) -> int | None:
        """None if the logits are not numbers, as after an overflow in 16 bits."""
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return None
        if self._sampling.temperature < _GREEDY_BELOW:
            return best
        weights = np.exp((logits - logits[best]) / self._sampling.temperature)
        tokens = _candidates(weights, self._sampling)
        totals = np.cumsum(weights[tokens], dtype=np.float64)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def _candidates(weights: NDArray[np.float32], sampling: Sampling) -> NDArray[np.intp]:
    """The tokens left by top_k, then top_p, then min_p. The likeliest has weight 1, and stays."""
    floor = 0.0
    if 0 < sampling.top_k < len(weights):
        floor = float(np.partition(weights, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        floor = _nucleus_floor(weights[weights >= floor] if floor else weights, sampling.top_p)
    return np.flatnonzero(weights >= max(floor, sampling.min_p))


def _nucleus_floor(weights: NDArray[np.float32], top_p: float) -> float:
    """The weight of the last token needed to reach `top_p` of the total."""
    total = float(weights.sum())
    # Lighter tokens than these cannot add up to 1 - top_p, so they need no sorting.
    heavy = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = int(np.searchsorted(np.cumsum(heavy, dtype=np.float64), top_p * total))
    return float(heavy[min(last, len(heavy) - 1)])
