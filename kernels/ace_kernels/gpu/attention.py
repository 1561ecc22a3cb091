"""Paged causal attention in Triton: prefill and decode, whole or in a sliding window.

A program takes one KV head, a tile of one sequence's queries, and a split of the tokens that they
see. Queries count through the heads that share the KV head, then through the rows, so even a
single decoded row reads each page once for all of its heads.

Decodes that share a prefix skip it here. `attend_shared` has read it for all of them, and they add
its results to their own.
"""

import triton
import triton.language as tl

from ace_kernels.gpu import sharing
from ace_kernels.gpu.e4m3 import _widen
from ace_kernels.gpu.tiles import FIELDS_OF_A_SPLIT

SPLIT_FIELDS = tl.constexpr(FIELDS_OF_A_SPLIT)
SPAN_FIELDS, TILE_FIELDS = tl.constexpr(sharing.SPAN_FIELDS), tl.constexpr(sharing.TILE_FIELDS)


@triton.jit
def _tile(tiles, BLOCK_QUERIES: tl.constexpr):
    """The program's fields in `tiles`, its range of queries, its split and the tile's splits."""
    fields = tiles + tl.program_id(0) * SPLIT_FIELDS
    first = tl.load(fields)
    end = tl.minimum(tl.load(fields + 1), first + BLOCK_QUERIES)
    return fields, first, end, tl.load(fields + 4), tl.load(fields + 5)


@triton.jit
def _partial(program, lane, KV_HEADS: tl.constexpr, BLOCK_QUERIES: tl.constexpr):
    """Where a query's result for one split goes."""
    return (program * KV_HEADS + tl.program_id(1)) * BLOCK_QUERIES + lane


@triton.jit
def _head(query, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr):
    row = (query // Q_PER_KV).to(tl.int64)
    return (row * KV_HEADS + tl.program_id(1)) * Q_PER_KV + query % Q_PER_KV


@triton.jit
def _load_queries(queries, offsets, present, layer_kv):
    q = tl.load(queries + offsets, mask=present, other=0.0)
    if layer_kv.dtype.element_ty.primitive_bitwidth == 8:
        q = q.to(tl.float16)  # FP8 widens to this in one instruction.
    return q


@triton.jit
def _empty_sums(BLOCK_QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Each query's largest score, the total of its weights, and its weighted values."""
    return (
        tl.full([BLOCK_QUERIES], -1e30, tl.float32),  # Finite, as a query may see none of a split.
        tl.zeros([BLOCK_QUERIES], tl.float32),
        tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32),
    )


@triton.jit
def _shared_slot(spans, query, part, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr):
    """Where a query's result for one part of its shared prefix goes."""
    slot = tl.load(spans + query // Q_PER_KV * SPAN_FIELDS + 2) + part
    return (slot * KV_HEADS + tl.program_id(1)) * Q_PER_KV + query % Q_PER_KV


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


@triton.jit(do_not_specialize=["window"])
def attend(
    queries,  # [rows, KV_HEADS, Q_PER_KV, DIM]
    output,  # Shaped as `queries`.
    partials,  # float32 [programs, KV_HEADS, BLOCK_QUERIES, DIM]
    lses,  # The log-sum-exp of each partial, in base 2. Shaped as `partials`, without DIM.
    tiles,  # As `cut_tiles` gives them: a row for each program.
    spans,  # As `sharing.Sharing` has them. If it is None, so are the `shared` results.
    window,
    shared_partials,  # float32 [slots, KV_HEADS, Q_PER_KV, DIM]
    shared_lses,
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
    fields, first, end, split, splits = _tile(tiles, BLOCK_QUERIES)
    if first >= end:
        return
    shift = tl.load(fields + 2)
    earliest, latest = first // Q_PER_KV + shift, (end - 1) // Q_PER_KV + shift
    oldest = tl.maximum(earliest - window + 1, 0)
    if spans is not None:
        oldest = tl.load(spans + first // Q_PER_KV * SPAN_FIELDS)
    lane = tl.arange(0, BLOCK_QUERIES)
    query = tl.minimum(first + lane, end - 1)  # Spare lanes repeat the last query.
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = _head(query, KV_HEADS, Q_PER_KV)[:, None] * DIM + dims
    q = _load_queries(queries, offsets, dims < DIM, layer_kv)
    query_state = q, query // Q_PER_KV + shift, scale, window, oldest, latest
    table = page_tables + tl.load(fields + 3) * TABLES + (1 if WINDOWED else 0)
    pages = layer_kv + tl.program_id(1) * PAGE * 2 * DIM, table, page_stride

    start = oldest // BLOCK_TOKENS * BLOCK_TOKENS
    length = tl.cdiv(latest + 1 - start, splits * BLOCK_TOKENS) * BLOCK_TOKENS
    start += split * length
    stop = tl.minimum(start + length, latest + 1)
    sums = _empty_sums(BLOCK_QUERIES, BLOCK_DIM)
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
    if spans is not None:  # The splits take turns to add the parts of the shared prefix.
        for shared in range(split, tl.load(spans + first // Q_PER_KV * SPAN_FIELDS + 1), splits):
            slot = _shared_slot(spans, query, shared, KV_HEADS, Q_PER_KV)
            lse = tl.load(shared_lses + slot)
            result = tl.load(
                shared_partials + slot[:, None] * DIM + dims, mask=dims < DIM, other=0.0
            )
            new_max = tl.maximum(row_max, lse)
            rescale, share = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
            total = total * rescale + share
            weighted = weighted * rescale[:, None] + result * share[:, None]
            row_max = new_max
    total = tl.maximum(total, 1e-30)
    weighted /= total[:, None]
    present = first + lane < end
    if splits == 1:
        tl.store(output + offsets, weighted, mask=present[:, None] & (dims < DIM))
    else:
        part = _partial(tl.program_id(0), lane, KV_HEADS, BLOCK_QUERIES)
        tl.store(lses + part, row_max + tl.log2(total), mask=present)
        tl.store(
            partials + part[:, None] * DIM + dims, weighted, mask=present[:, None] & (dims < DIM)
        )


@triton.jit
def attend_shared(
    queries,
    partials,  # float32 [slots, KV_HEADS, Q_PER_KV, DIM]
    lses,
    tiles,  # These four are as `sharing.Sharing` has them.
    tile_count,
    members,  # Negative for a row that `queries` leaves out.
    spans,
    layer_kv,
    page_tables,
    page_stride,
    scale,
    KV_HEADS: tl.constexpr,
    Q_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
):
    """The queries of many sequences attend to one part of a prefix that all of them see whole.

    Programs take tiles in turn, so a graph's grid is small however many tiles a step has.
    """
    lane, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    head_kv = layer_kv + tl.program_id(1) * PAGE * 2 * DIM
    for tile in range(tl.program_id(0), tl.load(tile_count), tl.num_programs(0)):
        fields = tiles + tile * TILE_FIELDS
        listed = tl.load(fields) + lane
        row = tl.load(members + listed // Q_PER_KV, mask=listed < tl.load(fields + 1), other=-1)
        query = tl.maximum(row, 0) * Q_PER_KV + listed % Q_PER_KV
        present = (row >= 0)[:, None] & (dims < DIM)
        offsets = _head(query, KV_HEADS, Q_PER_KV)[:, None] * DIM + dims
        q = _load_queries(queries, offsets, present, layer_kv)
        row_max, total, weighted = _online_softmax(
            _empty_sums(BLOCK_QUERIES, BLOCK_DIM),
            (q, lane, scale, 0, 0, 0),  # Without masks, only the queries and the scale count.
            (head_kv, page_tables + tl.load(fields + 4) * TABLES, page_stride),
            tl.load(fields + 2),
            tl.load(fields + 3),
            False,
            TABLES,
            DIM,
            PAGE,
            BLOCK_DIM,
            BLOCK_TOKENS,
        )
        slot = _shared_slot(spans, query, tl.load(fields + 5), KV_HEADS, Q_PER_KV)
        tl.store(lses + slot, row_max + tl.log2(total), mask=row >= 0)
        tl.store(partials + slot[:, None] * DIM + dims, weighted / total[:, None], mask=present)


@triton.jit
def merge_splits(
    output,
    partials,
    lses,
    tiles,
    KV_HEADS: tl.constexpr,
    Q_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):
    """The programs of a tile's first split take turns at its queries, if it has more splits."""
    _, first, end, own_split, splits = _tile(tiles, BLOCK_QUERIES)
    if (own_split > 0) | (splits <= 1):
        return
    split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    present = (split < splits)[:, None] & (dims < DIM)[None, :]
    for lane in range(tl.program_id(2), end - first, tl.num_programs(2)):
        part = _partial(tl.program_id(0) + split, lane, KV_HEADS, BLOCK_QUERIES)
        lse = tl.load(lses + part, mask=split < splits, other=float("-inf"))
        share = tl.exp2(lse - tl.max(lse))
        parts = tl.load(partials + part[:, None] * DIM + dims[None, :], mask=present, other=0.0)
        merged = tl.sum(parts * share[:, None], 0) / tl.sum(share)
        head = _head(first + lane, KV_HEADS, Q_PER_KV)
        tl.store(output + head * DIM + dims, merged, mask=dims < DIM)
