"""Check a device's sampling against the host's, on the model's own logits, before using it."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ace_kernels import Pools
from ace_kernels.reference import relative_error
from ace_kernels.sampling import Draw, Masks, Rules, Samples, SamplingParams, sample
from ace_kernels.steps import Steps, sampled_in
from workers.engine.models.model import Model

_PENALTIES = SamplingParams(0, presence_penalty=30, frequency_penalty=30, repetition_penalty=1.5)
# Each case's rules and draft. In the first, the biases and penalties make the draft partly right.
CASES: tuple[tuple[Rules, list[int]], ...] = (
    (
        Rules(replace(_PENALTIES, logit_bias={1: 999, 2: 950, 3: 900, 4: 9999}, min_tokens=9), [4]),
        [2, 1, 5],
    ),
    (Rules(SamplingParams(temperature=0, top_logprobs=5)), []),
    (Rules(SamplingParams(temperature=2)), []),
    (Rules(SamplingParams(temperature=2, top_k=9), masked=True), []),
    (Rules(SamplingParams(temperature=1.5, top_p=0.8)), []),
    (Rules(SamplingParams(temperature=2, min_p=0.3)), []),
)
ROUNDING = 2e-3  # Of a random number, or of a log probability.
OTHER_INPUT = 0.1  # Logits that differ by this much came from another token.
_PAGE = np.zeros(1, np.int32)

log = logging.getLogger(__name__)


def checked_steps(model: Model, pools: Pools) -> Steps:
    """The pools must be unused. If sampling on the device fails, only it falls back to the host."""
    try:
        steps = model.steps(pools)
        if not steps.queued or _agrees_with_host(steps, model, pools):
            return steps
        problem = "sampling on the device disagrees with the reference"
    except Exception as error:
        log.warning("Sampling on the device failed", exc_info=True)
        problem = f"sampling on the device failed with {error!r:.200}"
    model.backend += f" (a slower fallback: {problem})"
    log.warning("The model runs on %s", model.backend)
    return model.host_steps(pools)


def _agrees_with_host(steps: Steps, model: Model, pools: Pools) -> bool:
    """Queues all cases before it reads any. Each starts from the first token of the one before."""
    random = np.random.default_rng(0)
    queued: list[tuple[Draw, Masks | None, Callable[[], Samples]]] = []
    words = -(-model.config.vocab_size // 32)
    for rules, draft in CASES:
        latest = np.array([sampled_in(0) if queued else 0, *draft], np.int32)
        earlier = np.array([1, 3, 3], np.int32)
        draw = Draw(rules, earlier, latest, 2, random.uniform(0.1, 0.9, len(latest)).tolist())
        masks = random.integers(-(2**31), 2**31, (1, words), np.int32) if rules.masked else None
        steps.forward([model.chunk(latest, 0, _PAGE, len(latest))], [draw])
        queued.append((draw, masks, steps.sample(masks, range(len(latest)))))
    steps.drain()

    token = 0
    for draw, masks, wait in queued:
        samples, draw.latest[0] = wait(), token
        logits = model.forward([model.chunk(draw.latest, 0, _PAGE, len(draw.latest))], pools).cpu()
        kept = torch.from_numpy(np.stack([*samples.logits.values()]))
        if relative_error(kept, logits) > OTHER_INPUT or not _agrees(samples, draw, masks):
            return False
        token = max(samples.tokens[0], 0)
    return True


def _agrees(actual: Samples, draw: Draw, masks: Masks | None) -> bool:
    """A larger random number never gives an earlier token, so two draws bound what is right."""
    logits = np.stack([*actual.logits.values()])
    low, high = (
        sample(logits, [replace(draw, uniforms=[each + shift for each in draw.uniforms])], masks)
        for shift in (-ROUNDING, ROUNDING)
    )
    bounds = zip(low.tokens, actual.tokens, high.tokens, strict=True)
    return all(least <= token <= most for least, token, most in bounds) and all(
        abs(actual.logprobs[row].sampled - sampled) <= ROUNDING
        and np.allclose(actual.logprobs[row].top, top, rtol=0, atol=ROUNDING)
        for row, (sampled, top) in low.logprobs.items()
    )
