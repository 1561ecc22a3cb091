"""The fallback without a compiler: plain torch, with each matrix laid out once for oneDNN."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ace_kernels.quantization import KVDType, Quantization, Weight
from ace_kernels.reference import ReferenceBackend

TYPICAL_ROWS = 64  # oneDNN picks a layout for this many, which then serves any number.


class Prepacked:
    """A matrix that is laid out at its first multiply, in place of the original.

    An embedding table tied to the output layer has been read by then, and keeps its layout.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._is_table = False

    @property
    def weight(self) -> Tensor:
        self._is_table = True
        return self._weight

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, len(self._weight))
        if self._is_table:
            return functional.linear(x, self._weight, self._bias)
        onednn = torch.ops.mkldnn
        if not self._weight.is_mkldnn:
            self._weight = onednn._reorder_linear_weight(self._weight, TYPICAL_ROWS)
        product: Tensor = onednn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return product


class PrepackedBackend(ReferenceBackend):
    name = "prepacked torch"

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        quantization: Quantization = "none",
    ) -> Any:
        dense = super().pack(weight, bias, gated=gated, quantization=quantization)
        return Prepacked(dense.weight, dense.bias)


def torch_backend(dtype: torch.dtype, kv_dtype: KVDType = "auto") -> ReferenceBackend:
    """Prepacked, if this build of torch can multiply `dtype` that way on this CPU."""
    try:
        Prepacked(torch.ones(2, 2, dtype=dtype), None)(torch.ones(1, 2, dtype=dtype))
    except (AttributeError, RuntimeError):
        return ReferenceBackend(dtype, "cpu", kv_dtype)
    return PrepackedBackend(dtype, "cpu", kv_dtype)
