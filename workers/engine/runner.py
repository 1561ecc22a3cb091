"""Run one step on the model, and sample its tokens. All of it happens on the model's thread."""

import logging
from functools import cached_property

from torch import Tensor

from ace_kernels import Chunk, Pools
from ace_kernels.sampling.top_k_top_p import Logits
from workers.engine.models import Model
from workers.engine.sampling.sampler import SampledToken, Sampler
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import SequenceResult, Step, StepOutput

log = logging.getLogger(__name__)


class ModelRunner:
    def __init__(self, model: Model, pools: Pools) -> None:
        self.model = model
        self.pools = pools

    def run(self, step: Step) -> StepOutput:
        step.copies()
        return self._forward(step.chunks) if step.chunks else {}

    def _forward(self, chunks: dict[Sequence, Chunk]) -> StepOutput:
        try:
            rows = _Rows(self.model.forward(list(chunks.values()), self.pools))
        except Exception as error:
            log.exception("A step of %d requests failed", len(chunks))
            # KV can be computed twice, but not a recurrent state; a ValueError precedes any work.
            repeatable = isinstance(error, ValueError) or not any(c.state for c in chunks.values())
            if len(chunks) == 1 or not repeatable:
                return dict.fromkeys(chunks)
            return {each: self._forward({each: chunk})[each] for each, chunk in chunks.items()}
        results: StepOutput = {}
        row = 0
        for sequence, chunk in chunks.items():
            if not chunk.logits:
                results[sequence] = SequenceResult(chunk.end)
            elif chunk.end == sequence.prompt_tokens:
                results[sequence] = SequenceResult(chunk.end, first_logits=rows[row])
            else:
                results[sequence] = _verify(sequence, chunk, rows, row)
            row += chunk.logits
        return results


class _Rows:
    """A step's logits. From a GPU, a row is copied only if its sampler needs more than the best."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def __getitem__(self, row: int) -> Logits:
        return self._logits[row].cpu().numpy()

    def sampled(self, row: int, sampler: Sampler) -> SampledToken | None:
        if self._logits.is_cpu or not sampler.argmax_only or self._best[row] < 0:
            return sampler.sampled(self[row])
        return sampler.take(self._best[row])

    @cached_property
    def _best(self) -> list[int]:
        """Each row's likeliest token, or -1 if its logit is not a number."""
        peaks, tokens = self._logits.max(dim=1)
        return tokens.where(peaks.isfinite(), -1).tolist()


def _verify(sequence: Sequence, chunk: Chunk, rows: _Rows, first_row: int) -> SequenceResult | None:
    """Verifies a draft: samples row after row, for as long as the samples match it.

    Each token is the one that plain decoding would sample with the same random numbers, so a draft
    changes neither the distribution nor a seeded reply.
    """
    known = len(chunk.tokens) - chunk.logits + 1
    samples: list[SampledToken] = []
    for row, drafted in enumerate([*chunk.tokens[known:].tolist(), None], first_row):
        sampled = rows.sampled(row, sequence.sampler)
        if sampled is None:
            return None
        samples.append(sampled)
        if sampled.token != drafted or sequence.stops_at(sampled):
            break
    return SequenceResult(chunk.start + known + len(samples) - 1, samples)
