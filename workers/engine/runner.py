"""Run one step on the model: the only place where the engine touches tensors."""

import logging

from kernels import Chunk
from workers.engine.models import Model
from workers.engine.scheduling.scheduler import Step
from workers.engine.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

# The next token of each sequence that was due one, or None for a sequence that failed.
Sampled = dict[Sequence, int | None]


class Runner:
    def __init__(self, model: Model, pages: int) -> None:
        self.model = model
        self.pool = model.new_pool(pages)

    def run(self, step: Step) -> Sampled:
        for source, target in step.copies:
            self.pool.copy_page(source, target)
        try:
            return self._forward(step.chunks)
        except Exception:
            log.exception("A step failed; running its requests one by one")
        # Computing a chunk twice does no harm, and alone it can fail only its own request.
        sampled: Sampled = {}
        for sequence, chunk in step.chunks.items():
            try:
                sampled |= self._forward({sequence: chunk})
            except Exception:
                sampled[sequence] = None
        return sampled

    def _forward(self, chunks: dict[Sequence, Chunk]) -> Sampled:
        logits = self.model.forward(list(chunks.values()), self.pool).cpu().numpy()
        due = [sequence for sequence, chunk in chunks.items() if chunk.wants_logits]
        return {each: each.sampler.pick(row) for each, row in zip(due, logits, strict=True)}
