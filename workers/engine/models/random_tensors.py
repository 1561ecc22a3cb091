"""Stand in for a checkpoint, with random tensors that keep activations near unit size."""

import zlib

import torch
from torch import Tensor

from ace_kernels.quantization import Weight, fp8_weight, to_e4m3
from workers.engine.models.fp8 import Fp8Scaling

ROUTERS = (".gate.weight", ".router.layer.weight")


class RandomTensors:
    """A name always gives the same tensor on the same kind of device."""

    def __init__(
        self,
        *,
        biases: bool = False,
        norm_offset: float = 0.0,
        device: str = "cpu",
        fp8: Fp8Scaling | None = None,
    ) -> None:
        self._biases = biases
        self._norm_offset = norm_offset  # Gains of 2 would sharpen attention, and its rounding.
        self._device = device
        self._fp8 = fp8

    def __contains__(self, name: str) -> bool:
        return self._biases or not name.endswith(".bias")

    def matrix(self, name: str, *shape: int) -> Weight:
        weight = self.read(name, *shape).flatten(0, -2)
        if self._fp8 is None or ".layers." not in name:
            return weight
        rows, inputs = weight.shape
        span = self._fp8.blocks[0][1] if self._fp8.blocks else inputs
        # Scales differ, so that a kernel which takes the wrong one is caught.
        scales = self.read(f"{name}_scale", rows * -(-inputs // span)).view(rows, -1) ** 4
        return fp8_weight(to_e4m3(weight * 256), scales / 256, span)

    def integers(self, name: str, *shape: int) -> Tensor:
        """Each row is an order of the numbers below its length."""
        return RandomTensors.read(self, name, *shape).argsort(dim=-1)

    def read(self, name: str, *shape: int) -> Tensor:
        random = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=random, device=self._device)
        if name.endswith(ROUTERS):
            noise *= 3  # An expert that rounding may swap for the next best then has a small share.
        if len(shape) > 1:
            return noise.mul_(shape[-1] ** -0.5)
        if name.endswith(("dt_bias", "A_log")):
            return noise - 2  # A state then fades over tens or hundreds of tokens.
        return noise / 10 + (0 if name.endswith(".bias") else 1 - self._norm_offset)
