"""Launch one layer's attention: over pages, over shared prefixes, and over gathered long chunks."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ace_kernels.batch import PAGE_TOKENS
from ace_kernels.gpu import attention as paged
from ace_kernels.gpu import prefill, sharing
from ace_kernels.gpu.metadata import (
    LONG_CHUNKS_ON_HOST,
    SHARED_MEMBERS,
    SHARED_SPANS,
    SHARED_TILE_COUNT,
    SHARED_TILES,
    TABLES,
    Metadata,
)
from ace_kernels.gpu.tiles import (
    MAX_SPLITS,
    Tiling,
    shared_tiling,
    tiles_key,
    tiling,
    without_fp8_conversions,
)
from ace_kernels.gpu.tuning import Tuning
from ace_kernels.interface import Attention
from ace_kernels.pools import KVPool, Pools
from ace_kernels.shapes import FULL, WINDOW

MERGING_PROGRAMS = 16  # For the queries of one long tile.
MIN_GATHERED_ROWS = 256  # Fewer would not repay the copy, or a launch for each chunk.
MAX_GATHERED_BYTES = 512 << 20


class LayerAttention:
    def __init__(
        self,
        layer: Attention,
        metadata: Metadata,
        pools: Pools,
        tuning: Tuning,
        *,
        sampled_only: bool,
    ) -> None:
        self._layer = layer
        self._metadata = metadata
        self._tuning = tuning
        self._sampled_only = sampled_only
        self._pool: KVPool = pools[layer.component]
        self._shape = self._pool.shape
        self._q_per_kv = self._shape.heads // self._shape.kv_heads
        self._scale = layer.scale * math.log2(math.e)
        layer_kv = self._pool.storage[:, layer.layer]
        if self._pool.is_fp8 and tuning.fp8_conversions:
            layer_kv = layer_kv.view(torch.float8_e4m3fn)
        self._pages = layer_kv, metadata[TABLES], layer_kv.stride(0)
        self._paging = {"PAGE": PAGE_TOKENS, "TABLES": 1 + (WINDOW in pools)}

    def __call__(self, queries: Tensor) -> Tensor:
        output = torch.empty_like(queries)
        if chunks := self._chunks_to_gather(queries.element_size()):
            for first, end, shift, table in chunks:
                self._attend_gathered(queries[first:end], output[first:end], first + shift, table)
        else:
            self._attend_tiles(queries, output, short=False)
        self._attend_tiles(queries, output, short=True)
        return output

    def _attend_tiles(self, queries: Tensor, output: Tensor, *, short: bool) -> None:
        pool, shape, chosen = self._pool, self._shape, self._tuning.prefill
        name = tiles_key(pool, sampled_only=self._sampled_only, short=short)
        tiles = self._metadata[name]
        if not len(tiles):
            return
        cut = tiling(pool, short=short)
        if not short:
            cut = self._fitted(cut)
        if not short and self._layer.component == FULL and chosen.kernel == "paged":
            cut = cut._replace(tokens=chosen.tokens or cut.tokens, stages=chosen.stages)
        spans, *prefixes = self._attend_shared(queries) if short else (None, None, None)
        splits = min(len(tiles), name.most_partials)
        parts = max(splits * shape.kv_heads * cut.queries, 1)
        partials = queries.new_empty(parts, shape.head_dim, dtype=torch.float32)
        results = output, partials, partials.new_empty(parts)
        paged.attend[len(tiles), shape.kv_heads](
            *(queries, *results, tiles, spans, name.window, *prefixes, *self._pages, self._scale),
            **self._sizes(cut),
            **self._reading(cut),
            WINDOWED=self._layer.component == WINDOW,
        )
        if splits:
            lanes = self._q_per_kv if short else MERGING_PROGRAMS
            paged.merge_splits[splits, shape.kv_heads, lanes](
                *results, tiles, **self._sizes(cut), BLOCK_SPLITS=MAX_SPLITS, maxnreg=255
            )

    def _attend_shared(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor] | tuple[None, ...]:
        """Each row's span of shared tokens, then the results of its parts and their weights."""
        metadata, shape = self._metadata, self._shape
        is_wanted = self._layer.component == FULL and self._tuning.shared_prefixes
        if not is_wanted or not len(metadata[SHARED_TILES]):
            return None, None, None
        cut = self._fitted(shared_tiling(self._pool))
        members, spans = (
            metadata[name, self._sampled_only] for name in (SHARED_MEMBERS, SHARED_SPANS)
        )
        slots = sharing.most_slots(len(members), shape.kv_heads, self._q_per_kv, cut.queries)
        partials = queries.new_empty(slots, shape.heads, shape.head_dim, dtype=torch.float32)
        lses = partials.new_empty(slots, shape.heads)
        paged.attend_shared[sharing.programs(shape.kv_heads), shape.kv_heads](
            *(queries, partials, lses, metadata[SHARED_TILES], metadata[SHARED_TILE_COUNT]),
            *(members, spans, *self._pages, self._scale),
            **self._sizes(cut),
            **self._reading(cut),
        )
        return spans, partials, lses

    def _fitted(self, cut: Tiling) -> Tiling:
        shifts = self._pool.is_fp8 and not self._tuning.fp8_conversions
        return without_fp8_conversions(cut) if shifts else cut

    def _sizes(self, cut: Tiling) -> dict[str, int]:
        return {
            "KV_HEADS": self._shape.kv_heads,
            "Q_PER_KV": self._q_per_kv,
            "DIM": self._shape.head_dim,
            "BLOCK_DIM": max(16, next_power_of_2(self._shape.head_dim)),
            "BLOCK_QUERIES": cut.queries,
        }

    def _reading(self, cut: Tiling) -> dict[str, int | None]:
        launch = {"num_warps": cut.warps, "num_stages": cut.stages, "maxnreg": cut.registers}
        return {"BLOCK_TOKENS": cut.tokens, **self._paging, **launch}

    def _chunks_to_gather(self, element_bytes: int) -> list[list[int]]:
        """All of the step's long chunks, or none. A graph has none, as its sizes are fixed."""
        known = self._metadata.get(LONG_CHUNKS_ON_HOST)
        is_wanted = self._layer.component == FULL and self._tuning.prefill.kernel != "paged"
        if known is None or not is_wanted or self._sampled_only:
            return []
        chunks: list[list[int]] = known.tolist()
        token_bytes = 2 * self._shape.kv_heads * self._shape.head_dim * element_bytes
        suit = all(
            end - first >= MIN_GATHERED_ROWS and (end + shift) * token_bytes <= MAX_GATHERED_BYTES
            for first, end, shift, _ in chunks
        )
        # cuDNN takes no attention over a single token.
        after_one = any(first + shift == 1 for first, _, shift, _ in chunks)
        return chunks if suit and not after_one else []

    def _attend_gathered(self, queries: Tensor, output: Tensor, cached: int, table: int) -> None:
        shape, chosen, cut = self._shape, self._tuning.prefill, tiling(self._pool, short=False)
        rows, dim, block = len(queries), shape.head_dim, chosen.tokens or cut.tokens
        length = cached + rows
        padded = cdiv(length, block) * block
        keys, values = queries.new_empty(2, shape.kv_heads, padded, dim)
        prefill.gather_kv[padded // PAGE_TOKENS, shape.kv_heads](
            *self._pages, keys, values, table, length, dim, **self._paging
        )
        if chosen.kernel == "gathered":
            blocks = (
                TensorDescriptor.from_tensor(x.view(-1, dim), [block, dim]) for x in (keys, values)
            )
            prefill.attend_gathered[shape.heads, cdiv(rows, cut.queries)](
                *(queries, output, *blocks, rows, cached, padded, self._scale),
                *(shape.heads, self._q_per_kv, dim, cut.queries, block),
                num_warps=cut.warps,
                num_stages=chosen.stages,
                maxnreg=cut.registers,
            )
            return
        q, target = (x.view(1, rows, shape.heads, dim).transpose(1, 2) for x in (queries, output))

        def over(tokens: slice, *, causal: bool) -> tuple[Tensor, Tensor]:
            k, v = keys[None, :, tokens], values[None, :, tokens]
            return torch_attention(chosen.kernel, q, k, v, self._layer.scale, causal=causal)

        # Torch's kernels agree on what is causal only for a square, so cached tokens go apart.
        attended, lse = over(slice(cached, length), causal=True)
        if cached:
            earlier, earlier_lse = over(slice(0, cached), causal=False)
            attended = attended.lerp(earlier, (earlier_lse - lse).sigmoid().to(q.dtype))
        target.copy_(attended)


def torch_attention(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool
) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp, which `scaled_dot_product_attention` does not return."""
    aten: Any = torch.ops.aten
    if kernel == "cudnn":
        results = aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, causal, scale=scale
        )
    elif q.is_cpu:
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, scale=scale
        )
    else:
        results = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    return results[0], results[1].reshape(*q.shape[:3], 1)
