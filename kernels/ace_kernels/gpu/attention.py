"""Paged causal attention in Triton: prefill and decode, whole or in a sliding window.

A program takes one KV head, a tile of one sequence's queries, and a split of the tokens that they
see. Queries count through the heads that share the KV head, then through the rows, so even a
single decoded row reads each page once for all of its heads.
"""

import triton
import triton.language as tl

from ace_kernels.gpu.e4m3 import _widen

MIN_SPLIT = tl.constexpr(256)  # Tokens


@triton.jit
def _tile(tiles, window, splits, Q_PER_KV: tl.constexpr, BLOCK_QUERIES: tl.constexpr):
    """A tile's query range, first and last positions, oldest visible token and splits in use."""
    fields = tiles + 4 * tl.program_id(0)
    first, shift = tl.load(fields), tl.load(fields + 2)
    end = tl.minimum(tl.load(fields + 1), first + BLOCK_QUERIES)
    earliest, latest = first // Q_PER_KV + shift, (end - 1) // Q_PER_KV + shift
    oldest = tl.maximum(earliest - window + 1, 0)
    used = tl.minimum(splits, tl.cdiv(latest + 1 - oldest, MIN_SPLIT))
    return first, end, earliest, latest, oldest, used


@triton.jit
def _head(query, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr):
    row = (query // Q_PER_KV).to(tl.int64)
    return (row * KV_HEADS + tl.program_id(1)) * Q_PER_KV + query % Q_PER_KV


@triton.jit
def _online_softmax(
    sums,
    queries,
    pages,
    start,
    stop,
    MASKED: tl.constexpr,
    TABLES: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """Add the tokens from `start` to `stop` to a running softmax."""
    row_max, total, weighted = sums
    q, position, scale, window, oldest, latest = queries
    head_kv, table, page_stride = pages
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for block in range(start, stop, BLOCK_TOKENS):
        token = tl.multiple_of(block, BLOCK_TOKENS) + tl.arange(0, BLOCK_TOKENS)
        # Slots outside the tile's reach are never read: they may hold NaN.
        written = ((token >= oldest) & (token <= latest)) if MASKED else (token < stop)
        page = tl.load(table + token // PAGE * TABLES, mask=written, other=0).to(tl.int64)
        stored = head_kv + (page * page_stride + token % PAGE * 2 * DIM)[:, None] + dims
        if MASKED or DIM < BLOCK_DIM:
            keys = tl.load(stored, mask=written[:, None] & (dims < DIM), other=0.0)
            values = tl.load(stored + DIM, mask=written[:, None] & (dims < DIM), other=0.0)
        else:
            keys = tl.load(stored)
            values = tl.load(stored + DIM)
        if keys.dtype.primitive_bitwidth == 8:
            keys, values = _widen(keys), _widen(values)

        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if MASKED:
            age = position[:, None] - token[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        total = total * rescale + tl.sum(weights, 1)
        weighted *= rescale[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")
        row_max = new_max
    return row_max, total, weighted


@triton.jit(do_not_specialize=["window", "splits"])
def attend(
    queries,  # [rows, KV_HEADS, Q_PER_KV, DIM]
    output,  # Shaped as `queries`.
    partials,  # float32 [tiles, KV_HEADS, BLOCK_QUERIES, splits, DIM]
    lses,  # The log-sum-exp of each partial, in base 2. Shaped as `partials`, without DIM.
    tiles,  # [tiles, 4]: first query; end of its sequence's; position less row; page table.
    window,
    splits,
    layer_kv,  # One layer of the pool: [pages, KV_HEADS, PAGE, 2, DIM], `page_stride` apart.
    page_tables,  # [sequences, pages, TABLES]
    page_stride,
    scale,  # For scores in base 2.
    KV_HEADS: tl.constexpr,
    Q_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
    WINDOWED: tl.constexpr,
):
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, end, earliest, latest, oldest, used = _tile(
        tiles, window, splits, Q_PER_KV, BLOCK_QUERIES
    )
    if (first >= end) | (split >= used):
        return
    lane = tl.arange(0, BLOCK_QUERIES)
    query = tl.minimum(first + lane, end - 1)  # Spare lanes repeat the last query.
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = _head(query, KV_HEADS, Q_PER_KV)[:, None] * DIM + dims
    q = tl.load(queries + offsets, mask=dims < DIM, other=0.0)
    if layer_kv.dtype.element_ty.primitive_bitwidth == 8:
        q = q.to(tl.float16)  # FP8 widens to this in one instruction.
    query_state = q, earliest + query // Q_PER_KV - first // Q_PER_KV, scale, window, oldest, latest
    table = page_tables + tl.load(tiles + 4 * tile + 3) * TABLES + (1 if WINDOWED else 0)
    pages = layer_kv + kv_head * PAGE * 2 * DIM, table, page_stride

    start = oldest // BLOCK_TOKENS * BLOCK_TOKENS
    length = tl.cdiv(latest + 1 - start, used * BLOCK_TOKENS) * BLOCK_TOKENS
    start += split * length
    stop = tl.minimum(start + length, latest + 1)
    sums = (
        tl.full([BLOCK_QUERIES], -1e30, tl.float32),  # Finite, as a query may see none of a split.
        tl.zeros([BLOCK_QUERIES], tl.float32),
        tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32),
    )
    # Only the blocks at the window's far edge and on the diagonal need masks.
    if WINDOWED:
        edge = tl.cdiv(tl.maximum(latest - window + 1, 0), BLOCK_TOKENS) * BLOCK_TOKENS
        edge = tl.maximum(start, tl.minimum(edge, stop))
        sums = _online_softmax(
            sums, query_state, pages, start, edge, True, TABLES, DIM, PAGE, BLOCK_DIM, BLOCK_TOKENS
        )
        start = edge
    near = tl.maximum(start, tl.minimum((earliest + 1) // BLOCK_TOKENS * BLOCK_TOKENS, stop))
    sums = _online_softmax(
        sums, query_state, pages, start, near, False, TABLES, DIM, PAGE, BLOCK_DIM, BLOCK_TOKENS
    )
    sums = _online_softmax(
        sums, query_state, pages, near, stop, True, TABLES, DIM, PAGE, BLOCK_DIM, BLOCK_TOKENS
    )

    row_max, total, weighted = sums
    total = tl.maximum(total, 1e-30)
    weighted /= total[:, None]
    present = first + lane < end
    if used == 1:
        tl.store(output + offsets, weighted, mask=present[:, None] & (dims < DIM))
    else:
        part = ((tile * KV_HEADS + kv_head) * BLOCK_QUERIES + lane) * splits + split
        tl.store(lses + part, row_max + tl.log2(total), mask=present)
        tl.store(
            partials + part[:, None] * DIM + dims, weighted, mask=present[:, None] & (dims < DIM)
        )


@triton.jit(do_not_specialize=["window", "splits"])
def merge_splits(
    output,
    partials,
    lses,
    tiles,
    window,
    splits,
    KV_HEADS: tl.constexpr,
    Q_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):
    """A program takes one query, of a tile that `attend` took in several splits."""
    tile, kv_head, lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, end, _, _, _, used = _tile(tiles, window, splits, Q_PER_KV, BLOCK_QUERIES)
    if (first + lane >= end) | (used == 1):
        return
    split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    part = ((tile * KV_HEADS + kv_head) * BLOCK_QUERIES + lane) * splits + split
    lse = tl.load(lses + part, mask=split < used, other=float("-inf"))
    share = tl.exp2(lse - tl.max(lse))
    present = (split < used)[:, None] & (dims < DIM)[None, :]
    parts = tl.load(partials + part[:, None] * DIM + dims[None, :], mask=present, other=0.0)
    merged = tl.sum(parts * share[:, None], 0) / tl.sum(share)
    tl.store(output + _head(first + lane, KV_HEADS, Q_PER_KV) * DIM + dims, merged, mask=dims < DIM)
