"""Move a checkpoint's tensors into a back end, as norms, vectors and packed matrices."""

from collections.abc import Iterable
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from ace_kernels.interface import Backend, Matrix
from ace_kernels.quantization import Quantization, Weight, scaled, stack
from workers.engine.models.config import for_vocabulary

ALL_ROWS = slice(None)


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, name: str, *shape: int) -> Weight: ...

    def integers(self, name: str, *shape: int) -> Tensor: ...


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

    def unquantized(self, inputs: int, outputs: dict[str, int]) -> Matrix:
        """As `matrix`, for a router or gates: they are small, and their rounding costs the most."""
        return self._backend.pack(self._joined(inputs, outputs))

    def matrix(
        self,
        inputs: int,
        outputs: dict[str, int],
        *,
        gated: bool = False,
        scale: float = 1.0,
        rows: Tensor | slice = ALL_ROWS,
    ) -> Matrix:
        """Stack the named projections, which share an input, so that one multiply serves all.

        `rows` picks from the stack, and reorders it.
        """
        bias = None
        if any(f"{name}.bias" in self.tensors for name in outputs):
            biases = [self.tensors.read(f"{name}.bias", count) for name, count in outputs.items()]
            bias = torch.cat(biases)[rows].float() * scale
        return self._pack(self._joined(inputs, outputs)[rows], bias, gated, scale)

    def stack(self, matrices: Iterable[Matrix]) -> Matrix:
        return self._backend.stack(list(matrices))

    def stacked(
        self, name: str, shape: tuple[int, int, int], *, gated: bool = False, scale: float = 1.0
    ) -> Matrix:
        """The stack of a tensor that holds every expert's matrix: [experts, outputs, inputs]."""
        weight, (count, rows, _) = self.tensors.matrix(name, *shape), shape
        parts = (weight[expert * rows : (expert + 1) * rows] for expert in range(count))
        return self.stack(self._pack(part, None, gated, scale) for part in parts)

    def _joined(self, inputs: int, outputs: dict[str, int]) -> Weight:
        read = self.tensors.matrix
        return stack([read(f"{name}.weight", rows, inputs) for name, rows in outputs.items()])

    def _pack(self, weight: Weight, bias: Tensor | None, gated: bool, scale: float) -> Matrix:
        weight = scaled(weight, scale)
        return self._backend.pack(weight, bias, gated=gated, quantization=self._quantization)
