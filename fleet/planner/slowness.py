"""Fits the simulated engine's speed to the time that real engines took over recent requests."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleet.live.traffic import SentRequest
from gateway.simulator.batching_engine import PER_READ_TOKEN, PER_STEP, Slowness, prefill_seconds

MIN_REQUESTS = 10


def fit_slowness(traffic: Sequence[SentRequest]) -> Slowness | None:
    """A request lasts for its own steps, and for the tokens of all that start meanwhile.

    None if too few requests have the engine's counts. `traffic` is oldest first.
    """
    by_endpoint = defaultdict(list)
    for sent in traffic:
        if sent.prompt_tokens and sent.cached_tokens is not None and sent.completion_tokens:
            by_endpoint[sent.endpoint].append(sent)
    if sum(map(len, by_endpoint.values())) < MIN_REQUESTS:
        return None
    table = np.concatenate([_costs_and_durations(each) for each in by_endpoint.values()])
    costs, durations = table[:, :2], table[:, 2]
    factors = np.linalg.lstsq(costs, durations)[0]
    if factors.min() <= 0:  # the traffic does not tell the two costs apart
        factors[:] = durations.sum() / costs.sum()
    return Slowness(*factors.tolist()) if factors.min() > 0 else None


def _costs_and_durations(traffic: Sequence[SentRequest]) -> NDArray[np.float64]:
    """A row for each request of one endpoint: seconds for steps, for tokens, and really taken."""
    starts, ends, steps, tokens = np.array([_times(sent) for sent in traffic]).T
    so_far = np.append(0, tokens.cumsum())
    meanwhile = so_far[starts.searchsorted(ends, "right")] - so_far[:-1]
    return np.column_stack([steps, meanwhile, ends - starts])


def _times(sent: SentRequest) -> tuple[float, float, float, float]:
    prompt, cached = sent.prompt_tokens or 0, sent.cached_tokens or 0
    reply = sent.completion_tokens or 0
    tokens = prefill_seconds(prompt - cached, cached) + PER_READ_TOKEN * prompt * reply
    return sent.at, sent.ended_at, PER_STEP * reply, tokens
