"""Weights on a GPU: plain ones for cuBLAS, and quantized ones for the Triton multiply."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from ace_kernels.gpu import quantized, rowwise
from ace_kernels.quantization import Quantized
from ace_kernels.reference import Dense

BLOCK = 1024


@dataclass(frozen=True, slots=True)
class DenseMatrix(Dense):
    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        residual.addmm_(x, self.weight.T)
        return residual if self.bias is None else residual.add_(self.bias)

    def rows(self, indices: Tensor, scale: float) -> Tensor:
        return gather_rows(self.weight, indices, scale)


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    weight: Quantized
    bias: Tensor | None
    dtype: torch.dtype  # The activations' dtype.

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, x.new_empty(len(x), len(self.weight.values)), add=False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._multiply(x, residual, add=True)

    def rows(self, indices: Tensor, scale: float) -> Tensor:
        weight, width = self.weight, self.weight.inputs
        output = indices.new_empty(len(indices), width, dtype=self.dtype)
        quantized.look_up[len(output), cdiv(width, BLOCK)](
            weight.values,
            weight.scales,
            indices,
            output,
            scale,
            weight.format == "mxfp4",
            width,
            BLOCK,
        )
        return output

    def _multiply(self, x: Tensor, output: Tensor, *, add: bool) -> Tensor:
        weight, (rows, outputs) = self.weight, output.shape
        # Few rows are bound by memory, and need many programs to keep it busy.
        block_rows, block_outputs, block_groups = (16, 32, 4) if rows <= 32 else (64, 64, 2)
        quantized.multiply[cdiv(rows, block_rows), cdiv(outputs, block_outputs)](
            *(x, weight.values, weight.scales, self.bias, output, rows),
            ADD=add,
            MXFP4=weight.format == "mxfp4",
            INPUTS=weight.inputs,
            OUTPUTS=outputs,
            BLOCK_ROWS=block_rows,
            BLOCK_OUTPUTS=block_outputs,
            BLOCK_GROUPS=block_groups,
        )
        return output


Matrix = DenseMatrix | QuantizedMatrix


def gather_rows(source: Tensor, indices: Tensor, scale: float = 1.0) -> Tensor:
    width = source.shape[1]
    output = source.new_empty(len(indices), width)
    rowwise.gather_rows[len(output), cdiv(width, BLOCK)](
        source, indices, output, scale, width, BLOCK
    )
    return output
