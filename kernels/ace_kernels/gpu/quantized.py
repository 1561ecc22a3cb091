"""Multiply by, look rows up in, and widen the formats of `ace_kernels.quantization`, in Triton."""

import triton
import triton.language as tl

from ace_kernels import quantization
from ace_kernels.gpu.e4m3 import _widen

GROUP = tl.constexpr(quantization.GROUP)


@triton.jit
def _weights(
    values,
    scales,
    row,
    first_group,
    FORMAT: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN_GROUPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):
    """float32 [BLOCK_ROWS, BLOCK_GROUPS * GROUP], with zeros past a row's last group."""
    BYTES: tl.constexpr = GROUP // 2 if FORMAT == "mxfp4" else GROUP
    SPANS: tl.constexpr = (GROUPS + SPAN_GROUPS - 1) // SPAN_GROUPS
    row = row.to(tl.int64)[:, None]
    group = first_group + tl.arange(0, BLOCK_GROUPS)[None, :]
    byte = first_group * BYTES + tl.arange(0, BLOCK_GROUPS * BYTES)[None, :]
    scale = tl.load(scales + row * SPANS + group // SPAN_GROUPS, mask=group < GROUPS, other=0)
    stored = tl.load(values + row * GROUPS * BYTES + byte, mask=byte < GROUPS * BYTES, other=0.0)
    if FORMAT == "fp8":
        stored = _widen(stored)
    if FORMAT == "mxfp4":
        code = tl.interleave(stored & 15, stored >> 4).to(tl.uint16)
        # With its bits in a float16's places, an E2M1 number is 2 ** 14 times too small.
        bits = ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16)
        stored = bits.to(tl.float16, bitcast=True)
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 16384.0
    grouped = tl.reshape(stored.to(tl.float32), [BLOCK_ROWS, BLOCK_GROUPS, GROUP])
    scaled = grouped * scale.to(tl.float32)[:, :, None]
    return tl.reshape(scaled, [BLOCK_ROWS, BLOCK_GROUPS * GROUP])


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x,  # [rows, INPUTS]
    values,
    scales,
    bias,  # Or None.
    output,  # [rows, OUTPUTS]
    rows,
    ADD: tl.constexpr,  # Whether to add the product to `output`.
    FORMAT: tl.constexpr,
    SPAN_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):
    """Weights are widened in registers, so memory is read at their quantized size."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[None, :]
    column = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    inside = tl.minimum(column, OUTPUTS - 1)
    # Transposed, since tensor cores take only their left operand from registers.
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for group in range(0, GROUPS, BLOCK_GROUPS):
        at = group * GROUP + tl.arange(0, BLOCK_GROUPS * GROUP)[:, None]
        inputs = tl.load(x + row * INPUTS + at, mask=(row < rows) & (at < INPUTS), other=0.0)
        weights = _weights(
            values, scales, inside, group, FORMAT, GROUPS, SPAN_GROUPS, BLOCK_OUTPUTS, BLOCK_GROUPS
        )
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + inside).to(tl.float32)[:, None]
    target = output + row * OUTPUTS + column[:, None]
    present = (row < rows) & (column < OUTPUTS)[:, None]
    if ADD:
        sums += tl.load(target, mask=present, other=0.0).to(tl.float32)
    tl.store(target, sums, mask=present)


@triton.jit
def look_up(
    values,
    scales,
    indices,  # Or None, for every row in turn.
    output,
    factor,
    FORMAT: tl.constexpr,
    SPAN_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    picked = row + tl.arange(0, 1)
    if indices is not None:
        picked = tl.load(indices + picked)
    weights = _weights(
        values, scales, picked, first // GROUP, FORMAT, GROUPS, SPAN_GROUPS, 1, BLOCK // GROUP
    )
    column = first + tl.arange(0, BLOCK)[None, :]
    tl.store(output + row * INPUTS + column, weights * factor, mask=column < INPUTS)
