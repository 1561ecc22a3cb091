"""Run a model's steps one after another, from chunks to sampled tokens."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ace_kernels.batch import Batch, Chunk
from ace_kernels.pools import Pools, synchronize
from ace_kernels.sampling import Draw, Masks, Samples, sample


class Steps(Protocol):
    """Each step is a call of `forward` and then one of `sample`, all from one thread."""

    # Whether those calls only queue their work. If so, a chunk's first token may be
    # `sampled_in(row)`, which the device replaces with what the step before sampled in that row.
    queued: bool

    def forward(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> None:
        """`draws` has one for each chunk that wants logits. A ValueError precedes any work."""

    def sample(self, masks: Masks | None, keep: Sequence[int]) -> Callable[[], Samples]:
        """Returns a function, for any thread, that waits for the step's end and gives its tokens.

        Only then may the step's pages be freed, or copied to another tier.
        """

    def drain(self) -> None:
        """Waits for all that is queued, as is needed after a call that raised."""


@runtime_checkable
class SamplesOnDevice(Protocol):
    """A compiled model that has a form of `sample` of its own."""

    def steps(
        self, pools: Pools, vocab_size: int, batch_of: Callable[[Sequence[Chunk]], Batch]
    ) -> Steps: ...


def sampled_in(row: int) -> int:
    return -1 - row


class HostSteps:
    """Each forward pass has ended when it returns, and the host samples from its logits."""

    queued = False

    def __init__(self, forward: Callable[[Sequence[Chunk]], Tensor], device: str = "cpu") -> None:
        self._forward = forward
        self._device = device
        self._logits = torch.empty(0)
        self._draws: Sequence[Draw] = ()

    def forward(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> None:
        self._logits, self._draws = self._forward(chunks), draws

    def sample(self, masks: Masks | None, keep: Sequence[int]) -> Callable[[], Samples]:
        draws, self._draws = self._draws, ()
        samples = sample(self._logits.cpu().numpy(), draws, masks, keep)
        return lambda: samples

    def drain(self) -> None:
        synchronize(torch.empty(0, device=self._device))
