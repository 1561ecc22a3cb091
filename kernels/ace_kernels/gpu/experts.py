"""A mixture of experts in Triton: choose, multiply by expert, and sum.

A pair is a row with one of its experts, numbered row * CHOSEN + choice.
"""

import triton
import triton.language as tl

from ace_kernels.gpu.quantized import GROUP, _weights


@triton.jit(do_not_specialize=["rows"])
def choose(
    logits,  # [rows, EXPERTS]
    counts,  # [EXPERTS] Zero at first; then how many pairs each expert has.
    pairs,  # [EXPERTS, rows] Each expert's pairs. Their order varies, and no result depends on it.
    shares,  # [rows, CHOSEN]
    rows,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
):
    row, expert, choice = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_CHOSEN)
    scores = tl.load(logits + row * EXPERTS + expert, mask=expert < EXPERTS, other=float("-inf"))
    scores = scores.to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    # Even a row of NaN must choose distinct experts that exist, or `pairs` would overflow.
    scores = tl.where(expert < EXPERTS, tl.where(scores > -3e38, scores, -3e38), float("-inf"))
    picked, share = tl.zeros([BLOCK_CHOSEN], tl.int32), tl.zeros([BLOCK_CHOSEN], tl.float32)
    for i in range(CHOSEN):
        best = tl.argmax(scores, 0)
        picked = tl.where(choice == i, best, picked)
        share = tl.where(choice == i, tl.sum(tl.where(expert == best, weights, 0.0)), share)
        scores = tl.where(expert == best, float("-inf"), scores)
    total = tl.sum(share) if RENORMALIZED else tl.sum(weights)
    pair, present = row * CHOSEN + choice, choice < CHOSEN
    tl.store(shares + pair, share / total, mask=present)
    place = tl.atomic_add(counts + picked, 1, mask=present, sem="relaxed")
    tl.store(pairs + picked * rows + place, pair, mask=present)


@triton.jit
def _tile(
    values,
    scales,
    row,
    first_group,
    FORMAT: tl.constexpr,
    SPAN_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):
    """[BLOCK_ROWS, BLOCK_GROUPS * GROUP] weights, plain or quantized."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    if FORMAT == "none":
        at = first_group * GROUP + tl.arange(0, BLOCK_GROUPS * GROUP)[None, :]
        tile = tl.load(values + row.to(tl.int64)[:, None] * INPUTS + at, at < INPUTS, other=0.0)
    else:
        tile = _weights(
            values, scales, row, first_group, FORMAT, GROUPS, SPAN_GROUPS, BLOCK_ROWS, BLOCK_GROUPS
        )
    return tile


@triton.jit(do_not_specialize=["rows"])
def multiply_by_expert(
    x,
    values,  # The experts' matrices, one below the other.
    scales,  # Or None.
    output,  # [pairs, OUTPUTS]
    counts,
    pairs,
    rows,
    FORMAT: tl.constexpr,
    SPAN_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
):
    """A program takes a tile of one expert's pairs. It finds its expert from the counts."""
    tile, each = tl.program_id(1), tl.arange(0, BLOCK_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + each, mask=each < EXPERTS, other=0), BLOCK_ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    present = place < tl.load(counts + expert)
    pair = tl.load(pairs + expert * rows + place, mask=present, other=0).to(tl.int64)[None, :]
    source = x + (pair // CHOSEN if GATED else pair) * INPUTS
    column = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    row = expert * (2 if GATED else 1) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)

    # Transposed, as in quantized.multiply.
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    ups = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for group in range(0, (INPUTS + GROUP - 1) // GROUP, BLOCK_GROUPS):
        at = group * GROUP + tl.arange(0, BLOCK_GROUPS * GROUP)[:, None]
        inputs = tl.load(source + at, mask=at < INPUTS, other=0.0)
        weights = _tile(
            values, scales, row, group, FORMAT, SPAN_GROUPS, INPUTS, BLOCK_OUTPUTS, BLOCK_GROUPS
        )
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
        if GATED:
            up = row + OUTPUTS
            weights = _tile(
                values, scales, up, group, FORMAT, SPAN_GROUPS, INPUTS, BLOCK_OUTPUTS, BLOCK_GROUPS
            )
            ups = tl.dot(weights.to(inputs.dtype), inputs, ups, input_precision="ieee")
    if GATED:
        sums *= tl.sigmoid(sums) * ups
    inside = present[None, :] & (column < OUTPUTS)[:, None]
    tl.store(output + pair * OUTPUTS + column[:, None], sums, mask=inside)


@triton.jit
def add_outputs(
    outputs, shares, residual, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(residual + row * WIDTH + column, mask=column < WIDTH).to(tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = row * CHOSEN + choice
        output = tl.load(outputs + pair * WIDTH + column, mask=column < WIDTH)
        total += tl.load(shares + pair) * output.to(tl.float32)
    tl.store(residual + row * WIDTH + column, total, mask=column < WIDTH)
