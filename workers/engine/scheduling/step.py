"""What the scheduler asks of the model, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ace_kernels import Chunk
from workers.engine.sampling.sampler import Pick
from workers.engine.sampling.top_k_top_p import Logits
from workers.engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step did for one sequence."""

    computed: int  # its tokens that now have KV; a rejected draft is not among them
    picks: list[Pick] = field(default_factory=list)
    first_logits: Logits | None = None  # once the prompt is whole; twins pick from them too


Outcome = dict[Sequence, Progress | None]  # None: the model failed on it


@dataclass(frozen=True, slots=True)
class Step:
    """A chunk that wants k + 1 logits ends in a draft of k tokens."""

    copies: Callable[[], None]  # to make before the model runs
    chunks: dict[Sequence, Chunk]

    def after(self, outcome: Outcome) -> Self:
        """Fill a step that was planned ahead with the tokens that the one before it picked."""
        chunks = {
            sequence: replace(chunk, tokens=np.array([progress.picks[0].token], np.int32))
            for sequence, chunk in self.chunks.items()
            if (progress := outcome.get(sequence)) and not sequence.stops_at(progress.picks[0])
        }
        return replace(self, chunks=chunks)
