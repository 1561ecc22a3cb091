"""Run one step on the model, and pick its tokens. All of it happens on the model's thread."""

import logging
from functools import cached_property

from torch import Tensor

from ace_kernels import Chunk, Pools
from workers.engine.models import Model
from workers.engine.sampling.sampler import Pick, Sampler
from workers.engine.sampling.top_k_top_p import Logits
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Outcome, Progress, Step

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, model: Model, pools: Pools) -> None:
        self.model = model
        self.pools = pools

    def run(self, step: Step) -> Outcome:
        step.copies()
        return self._forward(step.chunks) if step.chunks else {}

    def _forward(self, chunks: dict[Sequence, Chunk]) -> Outcome:
        try:
            rows = _Rows(self.model.forward(list(chunks.values()), self.pools))
        except Exception as error:
            log.exception("A step of %d requests failed", len(chunks))
            # KV can be computed twice, but not a recurrent state; a ValueError precedes any work.
            repeatable = isinstance(error, ValueError) or not any(c.state for c in chunks.values())
            if len(chunks) == 1 or not repeatable:
                return dict.fromkeys(chunks)
            return {each: self._forward({each: chunk})[each] for each, chunk in chunks.items()}
        outcome: Outcome = {}
        row = 0
        for sequence, chunk in chunks.items():
            if not chunk.logits:
                outcome[sequence] = Progress(chunk.end)
            elif chunk.end == sequence.prompt_tokens:
                outcome[sequence] = Progress(chunk.end, first_logits=rows[row])
            else:
                outcome[sequence] = _verify(sequence, chunk, rows, row)
            row += chunk.logits
        return outcome


class _Rows:
    """A step's logits. From a GPU, a row is copied only if its sampler needs more than the best."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def __getitem__(self, row: int) -> Logits:
        return self._logits[row].cpu().numpy()

    def pick(self, row: int, sampler: Sampler) -> Pick | None:
        if self._logits.is_cpu or not sampler.argmax_only or self._best[row] < 0:
            return sampler.pick(self[row])
        return sampler.take(self._best[row])

    @cached_property
    def _best(self) -> list[int]:
        """Each row's likeliest token, or -1 if its logit is not a number."""
        peaks, tokens = self._logits.max(dim=1)
        return tokens.where(peaks.isfinite(), -1).tolist()


def _verify(sequence: Sequence, chunk: Chunk, rows: _Rows, first_row: int) -> Progress | None:
    """Pick row after row, for as long as the picks are the draft.

    Each pick is the one that plain decoding would have made with the same luck, so a draft
    changes neither the distribution nor a seeded reply.
    """
    known = len(chunk.tokens) - chunk.logits + 1
    picks: list[Pick] = []
    for row, drafted in enumerate([*chunk.tokens[known:].tolist(), None], first_row):
        if (pick := rows.pick(row, sequence.sampler)) is None:
            return None
        picks.append(pick)
        if pick.token != drafted or sequence.stops_at(pick):
            break
    return Progress(chunk.start + known + len(picks) - 1, picks)
