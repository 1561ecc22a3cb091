"""Move a checkpoint's tensors into a back end, as norms, vectors and packed matrices."""

from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from ace_kernels.interface import Backend, Matrix
from ace_kernels.quantization import Quantization, Weight, scaled, stack
from workers.engine.models.config import for_vocabulary


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, name: str, *shape: int) -> Weight: ...


class Weights(Generic[Matrix]):
    def __init__(
        self, tensors: Tensors, backend: Backend[Any, Matrix], quantization: Quantization
    ) -> None:
        self.tensors = tensors
        self._backend = backend
        self._quantization = quantization

    def place(self, tensor: Tensor) -> Tensor:
        """A copy in the form that operations take their small parameters."""
        return tensor.to(self._backend.device, torch.float32, copy=True).contiguous()

    def vector(self, name: str, size: int) -> Tensor:
        return self.place(self.tensors.read(name, size))

    def table(self, name: str, vocabulary: int, hidden: int) -> Matrix:
        weight = self.tensors.matrix(f"{name}.weight", vocabulary, hidden)
        return self._backend.pack(weight, quantization=for_vocabulary(self._quantization))

    def matrix(
        self, inputs: int, outputs: dict[str, int], *, gated: bool = False, scale: float = 1.0
    ) -> Matrix:
        """Stack the named projections, which share an input, so that one multiply serves all."""
        read, matrix = self.tensors.read, self.tensors.matrix
        parts = [matrix(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        weight = scaled(stack(parts), scale)
        bias = None
        if any(f"{name}.bias" in self.tensors for name in outputs):
            bias = torch.cat([read(f"{name}.bias", rows) for name, rows in outputs.items()])
            bias = bias.float() * scale
        return self._backend.pack(weight, bias, gated=gated, quantization=self._quantization)
