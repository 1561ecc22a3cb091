"""Weights on a GPU: plain ones for cuBLAS, and quantized ones with three ways to multiply."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ace_kernels.gpu import e4m3, quantized, rowwise
from ace_kernels.gpu.tuning import Tuning
from ace_kernels.quantization import Quantized
from ace_kernels.reference import Dense

BLOCK = 1024
WIDENED_ROWS = 256  # With more rows, cuBLAS repays a pass that widens quantized weights.
WIDENED_WEIGHTS = 1 << 27  # The most at a time: 256 MB in 16 bits.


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
    tuning: Tuning

    @classmethod
    def of(cls, weight: Quantized, bias: Tensor | None, dtype: torch.dtype, tuning: Tuning) -> Self:
        if weight.format == "fp8" and tuning.fp8_conversions:
            weight = replace(weight, values=weight.values.view(torch.float8_e4m3fn))
        return cls(weight, bias, dtype, tuning)

    def __call__(self, x: Tensor) -> Tensor:
        if self._has_scaled_multiply:
            return self._scaled_multiply(x)
        return self._multiply(x, x.new_empty(len(x), len(self.weight.values)), add=False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if self._has_scaled_multiply:
            return residual.add_(self._scaled_multiply(x))
        return self._multiply(x, residual, add=True)

    def rows(self, indices: Tensor, scale: float) -> Tensor:
        return _look_up(self.weight, indices, scale, self.dtype)

    @property
    def _has_scaled_multiply(self) -> bool:
        """Torch's FP8 multiply takes one scale for each row, and sizes in multiples of 16."""
        outputs, spans = self.weight.scales.shape
        suits = self.weight.format == "fp8" and spans == 1 and outputs % 16 == 0
        return suits and self.tuning.scaled_multiplies

    def _scaled_multiply(self, x: Tensor) -> Tensor:
        """Each row of `x` is rounded to FP8 too, with a scale of its own."""
        (rows, width), padded = x.shape, self.weight.values.shape[1]
        codes = x.new_empty(rows, padded, dtype=torch.uint8)
        scales = x.new_empty(rows, 1, dtype=torch.float32)
        e4m3.quantize_rows[rows,](x, codes, scales, width, padded, **whole_row(padded))
        product = torch._scaled_mm(
            codes.view(torch.float8_e4m3fn),
            self.weight.values.view(torch.float8_e4m3fn).T,  # It must be column-major.
            scales,
            self.weight.scales.view(1, -1),
            out_dtype=x.dtype,
            use_fast_accum=True,
        )
        return product if self.bias is None else product.add_(self.bias)

    def _multiply(self, x: Tensor, output: Tensor, *, add: bool) -> Tensor:
        weight, (rows, outputs) = self.weight, output.shape
        if rows > WIDENED_ROWS and self.tuning.widened_multiplies:
            return self._widened_multiply(x, output, add=add)
        # Few rows are bound by memory, and need many programs to keep it busy.
        block_rows, block_outputs, block_groups = (16, 32, 4) if rows <= 32 else (64, 64, 2)
        quantized.multiply[cdiv(rows, block_rows), cdiv(outputs, block_outputs)](
            *(x, weight.values, weight.scales, self.bias, output, rows),
            ADD=add,
            **format_arguments(weight),
            OUTPUTS=outputs,
            BLOCK_ROWS=block_rows,
            BLOCK_OUTPUTS=block_outputs,
            BLOCK_GROUPS=block_groups,
        )
        return output

    def _widened_multiply(self, x: Tensor, output: Tensor, *, add: bool) -> Tensor:
        """cuBLAS multiplies by a plain copy of the weight, made one slab of rows at a time."""
        outputs, inputs = self.weight.shape
        slab_rows = max(WIDENED_WEIGHTS // inputs // 128, 1) * 128  # Slabs stay aligned.
        for first in range(0, outputs, slab_rows):
            slab = slice(first, first + slab_rows)
            plain = _look_up(self.weight[slab], None, 1.0, self.dtype)
            output[:, slab].addmm_(x, plain.T, beta=int(add))  # At 0, NaN is not carried over.
        return output if self.bias is None else output.add_(self.bias)


Matrix = DenseMatrix | QuantizedMatrix


def format_arguments(weight: Quantized) -> dict[str, str | int]:
    """What a kernel needs to know to read a quantized weight."""
    return {"FORMAT": weight.format, "SPAN_GROUPS": weight.span_groups, "INPUTS": weight.inputs}


def whole_row(width: int) -> dict[str, int]:
    """The launch arguments of a kernel that holds a row in registers."""
    block = next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _look_up(weight: Quantized, indices: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
    rows = len(weight.values if indices is None else indices)
    output = weight.values.new_empty(rows, weight.inputs, dtype=dtype)
    quantized.look_up[rows, cdiv(weight.inputs, BLOCK)](
        weight.values,
        weight.scales,
        indices,
        output,
        scale,
        **format_arguments(weight),
        BLOCK=BLOCK,
    )
    return output


def gather_rows(source: Tensor, indices: Tensor, scale: float = 1.0) -> Tensor:
    width = source.shape[1]
    output = source.new_empty(len(indices), width)
    rowwise.gather_rows[len(output), cdiv(width, BLOCK)](
        source, indices, output, scale, width, BLOCK
    )
    return output
