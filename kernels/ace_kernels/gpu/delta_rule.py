"""Gated DeltaNet's recurrence in Triton. Its convolution and norm are in state_space.py."""

import triton
import triton.language as tl

from ace_kernels import recurrences
from ace_kernels.gpu.state_space import _softplus, _span

UNIT_EPSILON = tl.constexpr(recurrences.UNIT_EPSILON)


@triton.jit
def _inverse_length(x):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + UNIT_EPSILON)


@triton.jit
def _invert(below, SIZE: tl.constexpr):
    """The inverse of the identity plus a matrix that lies below the diagonal.

    Each round joins the inverses of two diagonal blocks. A power series would take fewer products,
    but its terms grow large and cancel when keys repeat.
    """
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, 0.0) - tl.where(apart == 1, below, 0.0)
    for level in tl.static_range(1, SIZE.bit_length() - 1):
        between = tl.where(apart >> level == 1, below, 0.0)
        product = tl.dot(inverse, between, input_precision="tf32x3")
        inverse -= tl.dot(product, inverse, input_precision="tf32x3")
    return inverse


@triton.jit
def delta_rule(
    scalars,  # [rows, 2, HEADS]: time steps, then betas
    convolved,  # [rows, CHANNELS]: values, then keys, then queries
    matrices,  # [slots, HEADS, DIM, STATE], `slot_stride` apart
    spans,
    slot_stride,
    dt_bias,
    decay,
    output,  # float32 [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """It divides its work as `state_space.scan` does, and follows `recurrences.delta_net`."""
    INNER: tl.constexpr = HEADS * DIM
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * STATE
    first, end, read, written = _span(spans, tl.program_id(0))
    if first == end:
        return
    head, lane = tl.program_id(1), tl.arange(0, BLOCK_ROWS)
    dim, n = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_STATE)
    cells = matrices + (head * DIM + dim[:, None]) * STATE + n[None, :]
    in_state = (dim < DIM)[:, None] & (n < STATE)[None, :]
    state = tl.zeros([BLOCK_DIM, BLOCK_STATE], tl.float32)
    if read >= 0:
        state = tl.load(cells + read * slot_stride, mask=in_state, other=0.0)
    bias, rate = tl.load(dt_bias + head), tl.load(decay + head)

    for start in tl.range(first, end, BLOCK_ROWS, num_stages=1):
        row, live = (start + lane).to(tl.int64), start + lane < end
        in_v, in_k = live[:, None] & (dim < DIM)[None, :], live[:, None] & (n < STATE)[None, :]
        channels = convolved + row[:, None] * CHANNELS
        v = tl.load(channels + head * DIM + dim[None, :], mask=in_v, other=0.0).to(tl.float32)
        shared = channels + INNER + head // (HEADS // GROUPS) * STATE + n[None, :]
        k = tl.load(shared, mask=in_k, other=0.0)
        q = tl.load(shared + GROUPS * STATE, mask=in_k, other=0.0)
        # Keys and queries enter the products as they are, and their scales come after.
        k_scale, q_scale = _inverse_length(k), _inverse_length(q) * STATE**-0.5
        own = scalars + row * 2 * HEADS + head
        step = tl.load(own, mask=live, other=0.0).to(tl.float32)
        beta = tl.where(live, tl.sigmoid(tl.load(own + HEADS, live, 0.0).to(tl.float32)), 0.0)
        log_rates = tl.where(live, _softplus(step + bias) * rate, 0.0)
        whole = tl.sum(log_rates)
        if BLOCK_ROWS == 1:
            key = k.to(tl.float32) * k_scale[:, None]
            state *= tl.exp(whole)
            lacking = (v - tl.sum(state * key, 1)[None, :]) * beta[:, None]
            state += tl.trans(lacking) * key
            y = tl.sum(state * q.to(tl.float32), 1)[None, :]
        else:
            totals = tl.cumsum(log_rates, 0)
            carried, causal = tl.exp(totals), lane[:, None] >= lane[None, :]
            kept = tl.exp(tl.where(causal, totals[:, None] - totals[None, :], float("-inf")))
            kept *= k_scale[None, :]
            overlaps = tl.dot(k, tl.trans(k), input_precision="ieee") * kept
            overlaps *= (beta * k_scale)[:, None]
            inverse = _invert(tl.where(lane[:, None] > lane[None, :], overlaps, 0.0), BLOCK_ROWS)
            before = tl.trans(state.to(k.dtype))
            recalled = tl.dot(k, before, input_precision="ieee") * (carried * k_scale)[:, None]
            lacking = tl.dot(inverse, (v - recalled) * beta[:, None], input_precision="tf32x3")
            mixing = tl.dot(q, tl.trans(k), input_precision="ieee") * kept
            y = tl.dot(q, before, input_precision="ieee") * carried[:, None]
            y = tl.dot(mixing.to(k.dtype), lacking.to(k.dtype), y, input_precision="ieee")
            lasting = (lacking * (tl.exp(whole - totals) * k_scale)[:, None]).to(k.dtype)
            state = tl.dot(tl.trans(lasting), k, state * tl.exp(whole), input_precision="ieee")
        target = output + row[:, None] * INNER + head * DIM + dim[None, :]
        tl.store(target, y * q_scale[:, None], mask=in_v)
    tl.store(cells + written * slot_stride, state, mask=in_state)
