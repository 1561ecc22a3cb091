"""Draw from a row of logits, and rank it, without sorting or scanning the vocabulary serially.

A row has 50,000 to 260,000 entries, so each function first reduces it to blocks or to the few
tokens that can matter. None of them changes the row.
"""

import math

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

_BLOCK = 512


def draw(
    logits: Logits, peak: float, luck: float, *, heat: float, top_k: int, top_p: float, min_p: float
) -> int:
    """Applies temperature, top_k, top_p and min_p in turn. `luck` is uniform in [0, 1)."""
    tokens = None
    if 0 < top_k < len(logits):
        tokens = _at_least_top(logits, top_k)
    elif min_p > 0 and top_p == 1:
        tokens = np.flatnonzero(logits >= peak + heat * math.log(min_p))
    weights = _weights(logits if tokens is None else logits[tokens], peak, heat)
    if top_p < 1 or min_p > 0:
        kept = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(weights))
        kept = kept[weights[kept] >= min_p]
        tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
    index = _weighted_index(weights, luck)
    return index if tokens is None else int(tokens[index])


def likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """That many tokens, best first."""
    if count == 0:
        return np.empty(0, np.intp)
    tokens = _at_least_top(logits, min(count, len(logits)))
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def log_total(logits: Logits) -> float:
    """What to take from a logit to make it a log probability."""
    peak = float(logits.max())
    return peak + math.log(_weights(logits, peak, 1).sum())


def _weights(logits: Logits, peak: float, heat: float) -> Logits:
    """The likeliest token weighs 1."""
    weights: Logits = logits - peak
    if heat != 1:
        weights *= 1 / heat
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
        if (heavy := weights[tokens]).sum() >= top_p * total:
            break
    ranked = np.sort(heavy)[::-1]
    last = int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total))
    return tokens.compress(heavy >= ranked[min(last, len(ranked) - 1)])


def _weighted_index(weights: Logits, luck: float) -> int:
    start = 0
    if len(weights) > _BLOCK:
        block, luck = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), luck)
        start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], luck)[0]


def _locate(weights: Logits, luck: float) -> tuple[int, float]:
    """The entry in which `luck` of the total falls, never one of weight 0, and how far into it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(luck * totals[-1], math.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(target, "right"))
    before = totals[index - 1] if index else 0.0
    return index, float((target - before) / (totals[index] - before))
