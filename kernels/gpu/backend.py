"""Launch the Triton kernels. Weights and KV are laid out as in the reference."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kernels.batch import PAGE_TOKENS, Batch, Indices
from kernels.gpu import attention, rowwise
from kernels.interface import KVPool, Norm, Operations, Step
from kernels.reference import Dense, ReferenceBackend

DECODE_QUERIES = 16  # The fewest rows that tl.dot takes.
PREFILL_QUERIES = 64
KEY_BLOCK_BYTES = 16 << 10  # Keeps pipelined keys and values within shared memory.
SWIGLU_BLOCK = 1024


class DeviceBatch:
    """A batch's arrays, copied to the device once for all layers."""

    def __init__(self, batch: Batch, pool: KVPool) -> None:
        def upload(indices: Indices) -> Tensor:
            return torch.from_numpy(indices).to(pool.storage.device)

        self.host = batch
        self.tokens, self.positions = upload(batch.tokens), upload(batch.positions)
        self.sequences, self.page_tables = upload(batch.sequences), upload(batch.page_tables)
        self.sampled, self.slots = upload(batch.sampled), upload(batch.slots())
        tiles = _query_tiles(batch, pool.shape.heads // pool.shape.kv_heads)
        self.tiles = {size: upload(np.array(spans, np.int32)) for size, spans in tiles.items()}


def _query_tiles(batch: Batch, sharing: int) -> dict[int, list[tuple[int, int]]]:
    """Cut each sequence's queries into tiles: one small one if that is enough, or large ones."""
    tiles: dict[int, list[tuple[int, int]]] = {}
    for first, end in pairwise((batch.sequence_bounds() * sharing).tolist()):
        size = DECODE_QUERIES if end - first <= DECODE_QUERIES else PREFILL_QUERIES
        tiles.setdefault(size, []).extend((start, end) for start in range(first, end, size))
    return tiles


class TritonOperations:
    def __init__(self, batch: Batch, pool: KVPool) -> None:
        self._batch = DeviceBatch(batch, pool)
        self._pool = pool
        self._block_dim = max(16, next_power_of_2(pool.shape.head_dim))

    def embed(self, table: Dense) -> Tensor:
        return _gather_rows(table.weight, self._batch.tokens)

    def angles(self, frequencies: Tensor) -> Tensor:
        positions, half = self._batch.positions, len(frequencies)
        output = frequencies.new_empty(len(positions), 2 * half)
        rowwise.angles[len(output),](positions, frequencies, output, half, next_power_of_2(half))
        return output

    def norm_linear(self, x: Tensor, norm: Norm, matrix: Dense) -> Tensor:
        rows, width = x.shape
        normed = torch.empty_like(x)
        rowwise.rms_norm[rows,](x, norm.weight, normed, norm.epsilon, width, next_power_of_2(width))
        return matrix(normed)

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Dense) -> Tensor:
        both = self.norm_linear(x, norm, gate_up)
        rows, width = len(both), both.shape[1] // 2
        output = both.new_empty(rows, width)
        rowwise.swiglu[rows, cdiv(width, SWIGLU_BLOCK)](both, output, width, SWIGLU_BLOCK)
        return output

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Dense) -> Tensor:
        residual.addmm_(x, matrix.weight.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def rotate_and_store(self, qkv: Tensor, angles: Tensor, layer: int) -> Tensor:
        shape, layer_kv = self._pool.shape, self._pool.storage[:, layer]
        queries = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
        rowwise.rotate_and_store[len(qkv),](
            qkv,
            angles,
            queries,
            layer_kv,
            self._batch.slots,
            layer_kv.stride(0),
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PAGE=PAGE_TOKENS,
            BLOCK_HEADS=next_power_of_2(shape.heads),
            BLOCK_DIM=self._block_dim,
        )
        return queries

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        batch, shape, layer_kv = self._batch, self._pool.shape, self._pool.storage[:, layer]
        output = torch.empty_like(queries)
        fitting_tokens = KEY_BLOCK_BYTES // (self._block_dim * queries.element_size())
        for size, tiles in batch.tiles.items():
            attention.attend[len(tiles), shape.kv_heads](
                queries,
                output,
                layer_kv,
                batch.page_tables,
                batch.positions,
                batch.sequences,
                tiles,
                layer_kv.stride(0),
                batch.page_tables.shape[1],
                math.log2(math.e) / math.sqrt(shape.head_dim),
                KV_HEADS=shape.kv_heads,
                SHARING=shape.heads // shape.kv_heads,
                DIM=shape.head_dim,
                PAGE=PAGE_TOKENS,
                BLOCK_DIM=self._block_dim,
                BLOCK_QUERIES=size,
                BLOCK_TOKENS=min(max(fitting_tokens, 16), 64),
            )
        return output

    def keep_sampled(self, *activations: Tensor) -> list[Tensor]:
        kept = [_gather_rows(x, self._batch.sampled) for x in activations]
        self._batch = DeviceBatch(self._batch.host.only_sampled(), self._pool)
        return kept


def _gather_rows(source: Tensor, indices: Tensor) -> Tensor:
    width = source.shape[1]
    output = source.new_empty(len(indices), width)
    rowwise.gather_rows[len(output),](source, indices, output, width, next_power_of_2(width))
    return output


class TritonBackend(ReferenceBackend):
    name = "Triton"

    def compile(self, forward: Callable[[Operations[Tensor, Dense]], Tensor]) -> Step:
        def step(batch: Batch, pool: KVPool) -> Tensor:
            # Triton launches on the current device, whichever one holds the tensors.
            with torch.cuda.device(pool.storage.get_device()):
                return forward(TritonOperations(batch, pool)).float()

        return step
