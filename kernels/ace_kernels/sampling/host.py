"""`sample` in NumPy: its form on a CPU, and the definition that the GPU's is held to."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ace_kernels.sampling.draws import (
    DISCARDED,
    GREEDY_BELOW,
    NO_TOKEN,
    Draw,
    LogProbabilities,
    Masks,
    Samples,
)
from ace_kernels.sampling.top_k_top_p import Logits, logsumexp, sample_token, top_tokens


def sample(
    logits: Logits, draws: Sequence[Draw], masks: Masks | None = None, keep: Iterable[int] = ()
) -> Samples:
    """Samples from [rows, vocabulary], which it leaves unchanged. The draws take the rows in turn.

    A row gets its mask, biases, penalties and `min_tokens`, and then temperature, top_k, top_p and
    min_p. A draft token stands only if it is the token sampled before it. So a draft changes
    neither the distribution nor a seeded reply.
    """
    tokens, logprobs = [DISCARDED] * len(logits), {}
    first_row = first_mask = 0
    for draw in draws:
        rules, latest = draw.rules, draw.latest.tolist()
        for depth, token in enumerate(latest):
            row = first_row + depth
            if depth and token != tokens[row - 1]:
                break
            mask = masks[first_mask + depth] if rules.masked and masks is not None else None
            tokens[row] = _choose(_scores(logits[row], draw, depth, mask), draw, depth)
            if rules.params.top_logprobs is not None and tokens[row] != NO_TOKEN:
                logprobs[row] = _logprobs(logits[row], tokens[row], rules.params.top_logprobs)
        first_row += len(latest)
        first_mask += len(latest) * rules.masked
    return Samples(tokens, logprobs, {row: logits[row] for row in keep})


def _scores(logits: Logits, draw: Draw, depth: int, mask: Masks | None) -> Logits:
    rules = draw.rules
    may_end = draw.outputs + depth >= rules.params.min_tokens
    if mask is not None:
        allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
        scores = np.where(allowed.view(np.bool_), logits, np.float32(-np.inf))
    elif rules.penalised or len(rules.biased) or not may_end:
        scores = logits.copy()
    else:
        return logits
    scores[rules.biased] += rules.biases
    if rules.penalised:
        _penalise(scores, draw, depth)
    if not may_end:
        scores[rules.end_tokens] = -np.inf
    return scores


def _penalise(scores: Logits, draw: Draw, depth: int) -> None:
    """An assignment through an index changes a repeated token once; `subtract.at`, every time."""
    params, tokens = draw.rules.params, np.concatenate([draw.earlier, draw.latest[: depth + 1]])
    if params.repetition_penalty != 1:
        seen, factor = scores[tokens], params.repetition_penalty
        scores[tokens] = np.where(seen > 0, seen / factor, seen * factor)
    outputs = tokens[len(tokens) - draw.outputs - depth :]
    scores[outputs] -= params.presence_penalty
    np.subtract.at(scores, outputs, np.float32(params.frequency_penalty))


def _choose(scores: Logits, draw: Draw, depth: int) -> int:
    params, best = draw.rules.params, int(scores.argmax())
    max_logit = float(scores[best])
    if not math.isfinite(max_logit):
        return NO_TOKEN
    if params.temperature < GREEDY_BELOW:
        return best
    return sample_token(
        scores,
        max_logit,
        draw.uniforms[depth],
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
    )


def _logprobs(logits: Logits, token: int, count: int) -> LogProbabilities:
    total = logsumexp(logits)
    top = tuple((int(each), float(logits[each]) - total) for each in top_tokens(logits, count))
    return LogProbabilities(float(logits[token]) - total, top)
