"""The `sample` operation: from a step's logits to its tokens. gpu/sampling.py is its GPU form."""

from ace_kernels.sampling.draws import (
    DISCARDED,
    NO_TOKEN,
    Draw,
    LogProbabilities,
    Masks,
    Rules,
    Samples,
    SamplingParams,
)
from ace_kernels.sampling.host import sample
from ace_kernels.sampling.top_k_top_p import Logits

__all__ = [
    "DISCARDED",
    "NO_TOKEN",
    "Draw",
    "LogProbabilities",
    "Logits",
    "Masks",
    "Rules",
    "Samples",
    "SamplingParams",
    "sample",
]
