"""Pack a matrix as native/weights.h lays it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ace_kernels.cpu import abi
from ace_kernels.cpu.memory import CACHE_LINE, Arena, round_up
from ace_kernels.quantization import GROUP, Quantization, Weight, format_of, quantize

STRIP = 16
PANEL = 32
STREAMS = 4
INPUT_MULTIPLE = 64
BATCH_WEIGHTS = 1 << 19  # The most weights that are converted to float32 at a time.


@dataclass(frozen=True, slots=True)
class Packed:
    matrix: abi.Matrix  # For a stack, the first of an array.
    memory: object  # What the matrix points into.


def stack(parts: Sequence[Packed]) -> Packed:
    array = (abi.Matrix * len(parts))(*(part.matrix for part in parts))
    return Packed(array[0], tuple(parts))


def packed_bytes(columns: int, inputs: int, element_bytes: int, quantization: Quantization) -> int:
    """The size of a matrix's weights. A quantized group has one element as its multiplier."""
    sizes = {"none": (GROUP - 1) * element_bytes, "int8": GROUP, "mxfp4": GROUP // 2, "fp8": GROUP}
    codes = sizes[quantization]
    return columns * round_up(inputs, INPUT_MULTIPLE) // GROUP * (codes + element_bytes)


@dataclass(frozen=True, slots=True)
class Packer:
    pack_rows: Callable[..., None]  # The library's function, bound to its context.
    element_bytes: int
    arena: Arena

    def pack(
        self, weight: Weight, bias: Tensor | None, *, gated: bool, quantization: Quantization
    ) -> Packed:
        rows, inputs = weight.shape
        quantization = format_of(weight, quantization)
        packed = self._allocate(rows, inputs, gated=gated, quantization=quantization)
        biases = torch.zeros(rows) if bias is None else bias.float().contiguous()
        batch = max(BATCH_WEIGHTS // inputs, PANEL)
        for first in range(0, rows, batch):
            values, scales = _source_rows(weight[first : first + batch], quantization)
            self.pack_rows(
                packed.matrix,
                values.data_ptr(),
                values.nbytes // len(values),
                None if scales is None else scales.data_ptr(),
                biases[first:].data_ptr(),
                first,
                len(values),
            )
        return packed

    def _allocate(
        self, rows: int, inputs: int, *, gated: bool, quantization: Quantization
    ) -> Packed:
        outputs = rows // 2 if gated else rows
        columns = 2 * round_up(outputs, STRIP) if gated else round_up(outputs, PANEL)
        vector_bytes = columns * torch.float32.itemsize
        weight_bytes = packed_bytes(columns, inputs, self.element_bytes, quantization)
        stream_bytes = round_up(weight_bytes // STREAMS, CACHE_LINE)
        memory = self.arena.take(2 * vector_bytes + STREAMS * stream_bytes)
        parts = memory.tensor_split([vector_bytes, 2 * vector_bytes])
        scales, biases, streams = (part.data_ptr() for part in parts)
        kind = abi.FORMATS.index(quantization)
        matrix = abi.Matrix(streams, stream_bytes, scales, biases, kind, inputs, outputs, gated)
        return Packed(matrix, memory)


def _source_rows(weight: Weight, quantization: Quantization) -> tuple[Tensor, Tensor | None]:
    if isinstance(weight, Tensor) and quantization == "none":
        return weight.float().contiguous(), None
    quantized = quantize(weight, quantization)
    return quantized.values.contiguous(), quantized.float_scales()
