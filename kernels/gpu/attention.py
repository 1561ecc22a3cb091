"""Paged causal attention in Triton, for prefill and decode."""

import triton
import triton.language as tl


@triton.jit
def attend(
    queries,  # [rows, KV_HEADS, SHARING, DIM]
    output,  # Likewise.
    layer_kv,  # One layer of the pool: [pages, KV_HEADS, PAGE, 2, DIM], `page_stride` apart.
    page_tables,
    positions,
    sequences,
    tiles,  # [tiles, 2]: a tile's first query, and the end of its sequence's queries.
    page_stride,
    table_width,
    scale,  # For scores in base 2.
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """One program takes one KV head and a tile of one sequence's queries.

    Queries count through the heads that share the KV head, then through the rows, so even a
    single decoded row reads each page once for all of its heads.
    """
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    query = first + tl.arange(0, BLOCK_QUERIES)
    row = query // SHARING
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    head = (row.to(tl.int64) * KV_HEADS + kv_head) * SHARING + query % SHARING
    offsets = head[:, None] * DIM + dims
    present = (query < end)[:, None] & (dims < DIM)
    q = tl.load(queries + offsets, mask=present, other=0.0)
    position = tl.load(positions + row, mask=query < end, other=0)
    length = tl.max(position) + 1
    table = page_tables + tl.load(sequences + first // SHARING) * table_width

    peak = tl.full([BLOCK_QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    weighted = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for start in range(0, length, BLOCK_TOKENS):
        token = start + tl.arange(0, BLOCK_TOKENS)
        page = tl.load(table + token // PAGE, mask=token < length, other=0).to(tl.int64)
        slot = page * page_stride + (kv_head * PAGE + token % PAGE) * 2 * DIM
        written = (token < length)[:, None] & (dims < DIM)  # Stale slots are never read.
        keys = tl.load(layer_kv + slot[:, None] + dims, mask=written, other=0.0)
        values = tl.load(layer_kv + slot[:, None] + DIM + dims, mask=written, other=0.0)

        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(token[None, :] <= position[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        kept = tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        weighted *= kept[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")
        peak = new_peak
    tl.store(output + offsets, weighted / total[:, None], mask=present)
