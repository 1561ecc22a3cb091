"""The operations in plain torch: the definition that the tuned back ends are held to."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kernels.batch import PAGE_TOKENS, Batch, Indices
from kernels.interface import AttentionShape, KVPool, Norm, Operations, Step


@dataclass(frozen=True, slots=True)
class Dense:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class ReferenceOperations:
    def __init__(self, batch: Batch, pool: KVPool) -> None:
        self.batch = batch
        self.pool = pool

    def embed(self, table: Dense) -> Tensor:
        return table.weight[self._tensor(self.batch.tokens)]

    def angles(self, frequencies: Tensor) -> Tensor:
        angles = torch.outer(self._tensor(self.batch.positions).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def norm_linear(self, x: Tensor, norm: Norm, matrix: Dense) -> Tensor:
        normed = functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon)
        return matrix(normed.to(x.dtype))

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Dense) -> Tensor:
        gate, up = self.norm_linear(x, norm, gate_up).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Dense) -> Tensor:
        return residual + matrix(x)

    def rotate_and_store(self, qkv: Tensor, angles: Tensor, layer: int) -> Tensor:
        shape = self.pool.shape
        heads = torch.unflatten(qkv, 1, (-1, shape.head_dim))
        queries, keys, values = heads.tensor_split([shape.heads, -shape.kv_heads], dim=1)
        slots = self._tensor(self.batch.slots())
        stored = torch.stack([_rotate(keys, angles), values], dim=2)
        self.pool.storage[:, layer][slots // PAGE_TOKENS, :, slots % PAGE_TOKENS] = stored
        return _rotate(queries, angles).flatten(1)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        output = torch.empty_like(queries)
        for first, end in pairwise(self.batch.sequence_bounds()):
            length = int(self.batch.positions[end - 1]) + 1
            pages = self._tensor(self.batch.page_tables[self.batch.sequences[first]])
            stored = self.pool.storage[pages, layer].transpose(0, 1).flatten(1, 2)
            keys, values = stored[:, :length].unbind(2)
            positions = self._tensor(self.batch.positions[first:end])
            visible = torch.arange(length, device=queries.device) <= positions[:, None]
            heads = queries[first:end].view(len(positions), self.pool.shape.heads, -1)
            attended = functional.scaled_dot_product_attention(
                heads.transpose(0, 1)[None], keys[None], values[None], visible, enable_gqa=True
            )
            output[first:end] = attended[0].transpose(0, 1).flatten(1)
        return output

    def keep_sampled(self, *activations: Tensor) -> list[Tensor]:
        rows = self._tensor(self.batch.sampled)
        self.batch = self.batch.only_sampled()
        return [x[rows] for x in activations]

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.pool.storage.device)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


class ReferenceBackend:
    name = "plain torch"

    def __init__(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        self.dtype = dtype
        self.device = device
        self.description = f"{self.name} on {device}, {str(dtype).removeprefix('torch.')}"

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Dense:
        return Dense(self._copy(weight), None if bias is None else self._copy(bias))

    def new_pool(self, shape: AttentionShape, pages: int) -> KVPool:
        size = (pages, shape.layers, shape.kv_heads, PAGE_TOKENS, 2, shape.head_dim)
        return KVPool(shape, torch.empty(size, dtype=self.dtype, device=self.device))

    def compile(self, forward: Callable[[Operations[Tensor, Dense]], Tensor]) -> Step:
        return lambda batch, pool: forward(ReferenceOperations(batch, pool)).float()

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)
