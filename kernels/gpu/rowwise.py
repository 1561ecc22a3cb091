"""The Triton kernels that treat each row alone. All compute in float32."""

import triton
import triton.language as tl


@triton.jit
def gather_rows(source, indices, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    picked = source + tl.load(indices + row).to(tl.int64) * WIDTH
    values = tl.load(picked + column, mask=column < WIDTH)
    tl.store(output + row * WIDTH + column, values, mask=column < WIDTH)


@triton.jit
def angles(positions, frequencies, output, HALF: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    pair = tl.arange(0, BLOCK)
    frequency = tl.load(frequencies + pair, mask=pair < HALF, other=0.0)
    angle = tl.load(positions + row).to(tl.float32) * frequency
    tl.store(output + row * 2 * HALF + pair, tl.cos(angle), mask=pair < HALF)
    tl.store(output + row * 2 * HALF + HALF + pair, tl.sin(angle), mask=pair < HALF)


@triton.jit
def rms_norm(source, weight, output, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.arange(0, BLOCK)
    x = tl.load(source + start + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gain
    tl.store(output + start + column, normed, mask=column < WIDTH)


@triton.jit
def swiglu(gate_up, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = gate_up + row * 2 * WIDTH + column
    gate = tl.load(gates, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=column < WIDTH)


@triton.jit
def _rotate_heads(
    source, target, target_stride, angles, HEADS: tl.constexpr, HALF: tl.constexpr, head, pair
):
    present = (head < HEADS) & (pair < HALF)
    cos = tl.load(angles + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(angles + HALF + pair, mask=pair < HALF, other=0.0)
    lows = source + head * 2 * HALF + pair
    low = tl.load(lows, mask=present, other=0.0).to(tl.float32)
    high = tl.load(lows + HALF, mask=present, other=0.0).to(tl.float32)
    tl.store(target + head * target_stride + pair, low * cos - high * sin, mask=present)
    tl.store(target + head * target_stride + HALF + pair, high * cos + low * sin, mask=present)


@triton.jit
def rotate_and_store(
    qkv,
    angles,
    queries,
    layer_kv,  # One layer of the pool: [pages, KV_HEADS, PAGE, 2, DIM], `page_stride` apart.
    slots,
    page_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_DIM // 2)[None, :]
    source = qkv + row * (HEADS + 2 * KV_HEADS) * DIM
    row_angles = angles + row * DIM
    _rotate_heads(source, queries + row * HEADS * DIM, DIM, row_angles, HEADS, DIM // 2, head, pair)

    slot = tl.load(slots + row).to(tl.int64)
    stored = layer_kv + slot // PAGE * page_stride + slot % PAGE * 2 * DIM
    keys = source + HEADS * DIM
    _rotate_heads(keys, stored, PAGE * 2 * DIM, row_angles, KV_HEADS, DIM // 2, head, pair)

    dim = tl.arange(0, BLOCK_DIM)[None, :]
    present = (head < KV_HEADS) & (dim < DIM)
    values = tl.load(keys + (KV_HEADS + head) * DIM + dim, mask=present)
    tl.store(stored + head * PAGE * 2 * DIM + DIM + dim, values, mask=present)
