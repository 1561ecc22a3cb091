"""Estimates each endpoint's prefill time per token, which is what a cached token saves."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fleet.models import PrefillFit, RequestRecord
from fleet.usage.totals import tokens_waited_for

_DECAY_REPLIES = 5000
_MIN_SPREAD_TOKENS = 16  # prompts that differ by less say nothing of the slope


class Reply(NamedTuple):
    computed_tokens: int
    written_tokens: int
    first_byte_ms: float  # without the wait in the gateway's queue


class PrefillCostModel:
    """A least-squares fit of `first byte = overhead + slope * computed + c * written`.

    It stores only the moment matrix, in which older replies decay exponentially.
    """

    def __init__(self, moments: Sequence[Sequence[float]] | None = None) -> None:
        self.moments = np.array(moments, float) if moments else np.zeros((4, 4))

    def fit(self, replies: Sequence[Reply]) -> None:
        rows = np.array([(1, *reply) for reply in replies], float)
        self.moments *= np.exp(-len(replies) / _DECAY_REPLIES)
        self.moments += rows.T @ rows

    @property
    def ms_per_token(self) -> float:
        """The fitted slope, or 0 while prompt lengths vary too little to fit it."""
        products = self.moments[1:] / self.moments[0, 0]
        means = products[:, 0]
        covariance = products[:, 1:] - np.outer(means, means)
        if covariance[0, 0] < _MIN_SPREAD_TOKENS**2:
            return 0.0
        slope = np.linalg.lstsq(covariance[:2, :2], covariance[:2, 2], rcond=1e-9)[0][0]
        # However noisy the fit, prefill took no longer than the whole wait.
        return float(max(0.0, min(slope, means[2] / means[0])))


def fit_prefill_costs(records: Iterable[RequestRecord]) -> dict[str, float]:
    """Updates the models, and returns ms per token by endpoint. Hold the usage lock."""
    replies = defaultdict(list)
    for record in records:
        if record.prompt_tokens and record.cached_tokens is not None and record.ttft_ms is not None:
            computed = max(0, record.prompt_tokens - record.cached_tokens)
            reply = Reply(computed, tokens_waited_for(record), record.ttft_ms - record.queue_ms)
            replies[record.endpoint_name].append(reply)
    stored = dict(
        PrefillFit.objects.filter(endpoint__in=replies).values_list("endpoint", "moments")
    )
    models = {endpoint: PrefillCostModel(stored.get(endpoint)) for endpoint in replies}
    for endpoint, model in models.items():
        model.fit(replies[endpoint])
    PrefillFit.objects.bulk_create(
        [PrefillFit(endpoint=url, moments=model.moments.tolist()) for url, model in models.items()],
        update_conflicts=True,
        unique_fields=["endpoint"],
        update_fields=["moments", "updated_at"],
    )
    return {endpoint: model.ms_per_token for endpoint, model in models.items()}
