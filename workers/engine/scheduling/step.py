"""What the scheduler asks of the model, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass

from ace_kernels import Chunk
from ace_kernels.sampling import Draw, Logits
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. A chunk that wants k + 1 logits ends in a draft of k tokens."""

    copies: Callable[[], None]  # page copies, to run before the model
    chunks: dict[Sequence, Chunk]
    draws: dict[Sequence, Draw]  # for the chunks that want logits
    # The chunks that continue one of the step before, which was still running when they were
    # planned. They assume that it accepts its whole draft, and that the reply goes on. If it
    # samples, the runner fills in their first token. If the assumption fails, they are void.
    follows: set[Sequence]
    has_prefill: bool


@dataclass(slots=True)
class SequenceResult:
    """What one step did for one sequence."""

    num_computed_tokens: int  # tokens that now have KV, without rejected drafts
    samples: list[SampledToken]
    as_expected: bool  # so a chunk that follows this one is not void
    first_logits: Logits | None = None  # at the prompt's end, for forks and repeats


# None: the model failed. A void chunk is left out, unless it computed the reply's last token.
StepOutput = dict[Sequence, SequenceResult | None]
