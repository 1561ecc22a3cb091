"""The Triton kernels that treat each row alone. All compute in float32."""

import triton
import triton.language as tl

from ace_kernels.gpu.e4m3 import _narrow


@triton.jit
def gather_rows(source, indices, output, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    picked = source + tl.load(indices + row).to(tl.int64) * WIDTH
    values = tl.load(picked + column, mask=column < WIDTH).to(tl.float32)
    tl.store(output + row * WIDTH + column, values * scale, mask=column < WIDTH)


@triton.jit
def angles(positions, frequencies, output, HALF: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    pair = tl.arange(0, BLOCK)
    frequency = tl.load(frequencies + pair, mask=pair < HALF, other=0.0)
    angle = tl.load(positions + row).to(tl.float32) * frequency
    tl.store(output + row * 2 * HALF + pair, tl.cos(angle), mask=pair < HALF)
    tl.store(output + row * 2 * HALF + HALF + pair, tl.sin(angle), mask=pair < HALF)


@triton.jit
def rms_norm(
    source, weight, output, epsilon, ADD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.arange(0, BLOCK)
    x = tl.load(source + start + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gain
    if ADD:
        normed += tl.load(output + start + column, mask=column < WIDTH).to(tl.float32)
    tl.store(output + start + column, normed, mask=column < WIDTH)


@triton.jit
def glu(gate_up, output, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = gate_up + row * 2 * WIDTH + column
    gate = tl.load(gates, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    # (1 + tanh(z)) / 2 is sigmoid(2 * z), and the factor is 2 * sqrt(2 / pi).
    argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(argument) * up, mask=column < WIDTH)


@triton.jit
def sigmoid_gate(x, gates, GATES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * GATES + column % GATES).to(tl.float32)
    value = tl.load(x + row * WIDTH + column, mask=column < WIDTH).to(tl.float32)
    tl.store(x + row * WIDTH + column, value * tl.sigmoid(gate), mask=column < WIDTH)


@triton.jit
def rotate_and_store(
    qkv,
    angles,  # Or None.
    query_gain,  # None, as is the next, if heads are not normed.
    key_gain,
    query_epsilon,
    key_epsilon,
    queries,
    layer_kv,  # One layer of the pool: [pages, KV_HEADS, PAGE, 2, DIM], `page_stride` apart.
    slots,  # Negative for a row that is padding.
    page_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,  # DIM / 2
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    """A program takes a few of one row's heads, which run queries, keys, values."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    present = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    raw_low = tl.load(source, mask=present, other=0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, mask=present, other=0.0).to(tl.float32)

    low, high = raw_low, raw_high
    if query_gain is not None:
        square = tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF)
        inverse = tl.rsqrt(square + tl.where(is_query, query_epsilon, key_epsilon))
        low *= inverse * _either(is_query, query_gain + pair, key_gain + pair, pair < HALF)
        upper = HALF + pair
        high *= inverse * _either(is_query, query_gain + upper, key_gain + upper, pair < HALF)
    if angles is not None:
        cos = tl.load(angles + row * 2 * HALF + pair, mask=pair < HALF, other=0.0)
        sin = tl.load(angles + row * 2 * HALF + HALF + pair, mask=pair < HALF, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    target = queries + (row * HEADS + head) * 2 * HALF + pair
    tl.store(target, low, mask=present & is_query)
    tl.store(target + HALF, high, mask=present & is_query)

    slot = tl.load(slots + row).to(tl.int64)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    place = (kv_head * PAGE + slot % PAGE) * 2 + is_value.to(tl.int32)
    stored = layer_kv + slot // PAGE * page_stride + place * 2 * HALF + pair
    low, high = tl.where(is_value, raw_low, low), tl.where(is_value, raw_high, high)
    if layer_kv.dtype.element_ty == tl.uint8:
        low, high = _narrow(low), _narrow(high)
    if slot >= 0:
        tl.store(stored, low, mask=present & (head >= HEADS))
        tl.store(stored + HALF, high, mask=present & (head >= HEADS))


@triton.jit
def _either(condition, first, second, mask):
    return tl.where(
        condition, tl.load(first, mask=mask, other=0.0), tl.load(second, mask=mask, other=0.0)
    )
