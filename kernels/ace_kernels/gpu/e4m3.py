"""E4M3 floats in Triton. Cards before sm_89 have no such type, so there they are plain bytes."""

import triton
import triton.language as tl

from ace_kernels import quantization

LARGEST = tl.constexpr(quantization.E4M3_LARGEST)


@triton.jit
def _widen(stored):
    """As float16, which holds every E4M3 number. From a plain byte, NaN becomes 480."""
    if stored.dtype == tl.uint8:
        code = stored.to(tl.uint16)
        # With its bits in a float16's places, an E4M3 number is 256 times too small.
        bits = ((code & 0x7F) << 7 | (code & 0x80) << 8).to(tl.uint16)
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    else:
        wide = stored.to(tl.float16)
    return wide


@triton.jit
def _narrow(x):
    """float32 to the bytes that `quantization.to_e4m3` gives.

    Triton's own cast needs sm_89, and its interpreter rounds it wrongly.
    """
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    # Round to three bits of mantissa, with ties to even, and change the bias from 127 to 7.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # The last bit of 2 ** 14 weighs 2 ** -9, which is the step between subnormal numbers.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def quantize_rows(
    x,  # [rows, WIDTH]
    codes,  # uint8 [rows, PADDED]
    scales,  # float32 [rows]
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / LARGEST, 1e-30)
    tl.store(scales + row, scale)
    tl.store(codes + row * PADDED + column, _narrow(values * (1 / scale)), mask=column < PADDED)
