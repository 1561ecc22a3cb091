"""What the scheduler asks of the model, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ace_kernels import Chunk
from ace_kernels.sampling.top_k_top_p import Logits
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class SequenceResult:
    """What one step did for one sequence."""

    num_computed_tokens: int  # tokens that now have KV, without rejected drafts
    samples: list[SampledToken] = field(default_factory=list)
    first_logits: Logits | None = None  # at the prompt's end; forks sample from them too


StepOutput = dict[Sequence, SequenceResult | None]  # None: the model failed


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. A chunk that wants k + 1 logits ends in a draft of k tokens."""

    copies: Callable[[], None]  # page copies, to run before the model
    chunks: dict[Sequence, Chunk]

    def after(self, results: StepOutput) -> Self:
        """Fills a step that was planned ahead with the tokens that the previous step sampled."""
        chunks = {
            sequence: replace(chunk, tokens=np.array([result.samples[0].token], np.int32))
            for sequence, chunk in self.chunks.items()
            if (result := results.get(sequence)) and not sequence.stops_at(result.samples[0])
        }
        return replace(self, chunks=chunks)
