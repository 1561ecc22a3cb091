"""Attention of one long chunk in Triton, over keys and values that are first gathered from pages.

Contiguous blocks can be loaded by the tensor copy engine of sm_90, which frees the warps for
multiplies. On older cards Triton turns a descriptor's loads into plain ones.
"""

import triton
import triton.language as tl

from ace_kernels.gpu.e4m3 import _widen


@triton.jit(do_not_specialize=["table", "length"])
def gather_kv(
    layer_kv,  # One layer of the pool: [pages, KV_HEADS, PAGE, 2, DIM], `page_stride` apart.
    page_tables,
    page_stride,
    keys,  # [KV_HEADS, tokens padded to whole blocks, DIM]
    values,
    table,
    length,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TABLES: tl.constexpr,
):
    """A program copies one head of one page. Past `length` it writes zeros, and never NaN."""
    index, kv_head = tl.program_id(0), tl.program_id(1)
    offset, dims = tl.arange(0, PAGE)[:, None], tl.arange(0, DIM)[None, :]
    page = tl.load(page_tables + (table + index) * TABLES, mask=index * PAGE < length, other=0)
    stored = layer_kv + page.to(tl.int64) * page_stride + (kv_head * PAGE + offset) * 2 * DIM + dims
    written = index * PAGE + offset < length
    key = tl.load(stored, mask=written, other=0.0)
    value = tl.load(stored + DIM, mask=written, other=0.0)
    if key.dtype.primitive_bitwidth == 8:
        key, value = _widen(key), _widen(value)
    target = ((kv_head * tl.num_programs(0) + index) * PAGE + offset) * DIM + dims
    tl.store(keys + target, key)
    tl.store(values + target, value)


@triton.jit
def _online_softmax(sums, queries, kv, start, stop, MASKED: tl.constexpr, TOKENS: tl.constexpr):
    """Add the tokens from `start` to `stop` to a running softmax."""
    row_max, total, weighted = sums
    q, position, scale = queries
    keys, values, base = kv
    for block in range(start, stop, TOKENS):
        scores = tl.dot(q, keys.load([base + block, 0]).T, input_precision="ieee")
        if MASKED:
            token = block + tl.arange(0, TOKENS)
            scores = tl.where(token[None, :] <= position[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        total = total * rescale + tl.sum(weights, 1)
        weighted *= rescale[:, None]
        block_values = values.load([base + block, 0])
        weighted = tl.dot(weights.to(q.dtype), block_values, weighted, input_precision="ieee")
        row_max = new_max
    return row_max, total, weighted


@triton.jit(do_not_specialize=["rows", "cached", "padded"])
def attend_gathered(
    queries,  # [rows, HEADS, DIM], at the positions from `cached` on.
    output,
    keys,  # A descriptor of [KV heads * padded, DIM], in blocks of BLOCK_TOKENS.
    values,
    rows,
    cached,
    padded,
    scale,  # For scores in base 2. It must be positive.
    HEADS: tl.constexpr,
    Q_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_ROWS  # The longest starts first.
    row = first + tl.arange(0, BLOCK_ROWS)
    offsets = (row[:, None] * HEADS + head) * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(queries + offsets, mask=row[:, None] < rows, other=0.0)
    sums = (
        tl.full([BLOCK_ROWS], float("-inf"), tl.float32),  # Every row sees the first block.
        tl.zeros([BLOCK_ROWS], tl.float32),
        tl.zeros([BLOCK_ROWS, DIM], tl.float32),
    )
    query_state, kv = (q, cached + row, scale), (keys, values, head // Q_PER_KV * padded)
    near = (cached + first) // BLOCK_TOKENS * BLOCK_TOKENS
    stop = cached + tl.minimum(first + BLOCK_ROWS, rows)
    sums = _online_softmax(sums, query_state, kv, 0, near, False, BLOCK_TOKENS)
    _, total, weighted = _online_softmax(sums, query_state, kv, near, stop, True, BLOCK_TOKENS)
    tl.store(output + offsets, weighted / total[:, None], mask=row[:, None] < rows)
