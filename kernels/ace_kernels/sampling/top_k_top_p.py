"""Sample from a row of logits, and find its top tokens, without sorting the vocabulary.

A row has 50,000 to 260,000 entries, so each function first reduces it to blocks or to the few
tokens that can matter. None of them changes the row.
"""

import math

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

_BLOCK = 512


def sample_token(
    logits: Logits,
    max_logit: float,
    uniform: float,
    *,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> int:
    """Applies temperature, top_k, top_p and min_p in turn. `uniform` is uniform in [0, 1)."""
    tokens = None
    if 0 < top_k < len(logits):
        tokens = _at_least_top(logits, top_k)
    elif min_p > 0 and top_p == 1:
        tokens = np.flatnonzero(logits >= max_logit + temperature * math.log(min_p))
    weights = _weights(logits if tokens is None else logits[tokens], max_logit, temperature)
    if top_p < 1 or min_p > 0:
        kept = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(weights))
        kept = kept[weights[kept] >= min_p]
        tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
    index = _weighted_index(weights, uniform)
    return index if tokens is None else int(tokens[index])


def top_tokens(logits: Logits, count: int) -> NDArray[np.intp]:
    """The `count` likeliest tokens, best first."""
    if count == 0:
        return np.empty(0, np.intp)
    tokens = _at_least_top(logits, min(count, len(logits)))
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def logsumexp(logits: Logits) -> float:
    """The normalizer: a logit minus this is a log probability."""
    max_logit = float(logits.max())
    return max_logit + math.log(_weights(logits, max_logit, 1).sum())


def _weights(logits: Logits, max_logit: float, temperature: float) -> Logits:
    """Unnormalized probabilities, scaled so that the likeliest token has 1."""
    weights: Logits = logits - max_logit
    if temperature != 1:
        weights *= 1 / temperature
    return np.exp(weights, out=weights)


def _at_least_top(logits: Logits, count: int) -> NDArray[np.intp]:
    """The `count` best tokens and those that tie with the last, in the vocabulary's order."""
    # Each block's best is a token of its own, so the count-th best of them is a lower bound.
    bests = np.maximum.reduceat(logits, np.arange(0, len(logits), _BLOCK))
    sample = bests if count <= len(bests) else logits
    tokens = np.flatnonzero(logits >= np.partition(sample, -count)[-count])
    values = logits[tokens]
    return tokens.compress(values >= np.partition(values, -count)[-count])


def _nucleus(weights: Logits, top_p: float) -> NDArray[np.intp]:
    """The fewest of the heaviest tokens that reach `top_p` of the total."""
    total = float(weights.sum())
    # Tokens lighter than the second floor cannot add up to 1 - top_p. The first mostly suffices.
    for floor in (1e-3, min(1, (1 - top_p) * total / len(weights))):
        tokens = np.flatnonzero(weights >= floor)
        heavy = weights[tokens]
        if heavy.sum() >= top_p * total:
            break
    ranked = np.sort(heavy)[::-1]
    last = int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total))
    return tokens.compress(heavy >= ranked[min(last, len(ranked) - 1)])


def _weighted_index(weights: Logits, uniform: float) -> int:
    start = 0
    if len(weights) > _BLOCK:
        block, uniform = _locate(
            np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform
        )
        start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], uniform)[0]


def _locate(weights: Logits, uniform: float) -> tuple[int, float]:
    """The entry at the fraction `uniform` of the total weight, and the fraction within it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(uniform * totals[-1], math.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(target, "right"))
    before = totals[index - 1] if index else 0.0
    return index, float((target - before) / (totals[index] - before))
