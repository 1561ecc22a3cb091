"""Stand in for a checkpoint, with random tensors that keep activations near unit size."""

import zlib

import torch
from torch import Tensor


class RandomTensors:
    """A name always gives the same tensor on the same kind of device."""

    def __init__(
        self, *, biases: bool = False, norm_offset: float = 0.0, device: str = "cpu"
    ) -> None:
        self._biases = biases
        self._norm_offset = norm_offset  # Gains of 2 would sharpen attention, and its rounding.
        self._device = device

    def __contains__(self, name: str) -> bool:
        return self._biases or not name.endswith(".bias")

    def read(self, name: str, *shape: int) -> Tensor:
        random = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=random, device=self._device)
        if len(shape) > 1:
            return noise.mul_(shape[-1] ** -0.5)
        if name.endswith(("dt_bias", "A_log")):
            return noise - 2  # A state then fades over tens or hundreds of tokens.
        return noise / 10 + (0 if name.endswith(".bias") else 1 - self._norm_offset)
