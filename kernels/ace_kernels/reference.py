"""The operations in plain torch: the definition that the tuned back ends are held to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ace_kernels import compressed_attention, recurrences
from ace_kernels.batch import PAGE_TOKENS, ZERO_STATE, Batch, Indices
from ace_kernels.interface import (
    Attention,
    CompiledModel,
    CompressedAttention,
    Compressor,
    DeltaNet,
    Experts,
    Mamba,
    Norm,
    Operations,
)
from ace_kernels.pools import KVPool, Pools, StatePool
from ace_kernels.quantization import (
    KVDType,
    Quantization,
    Weight,
    dequantize,
    from_e4m3,
    quantize,
    to_e4m3,
)
from ace_kernels.shapes import STATE, AttentionShape, StateShape

ATTENTION_BLOCK = 256  # Rows that share a mask, which is as wide as their context.
SCAN_BLOCK = 64  # Tokens whose recurrence is unrolled into one matrix.


@dataclass(frozen=True, slots=True)
class Dense:
    weight: Tensor  # [outputs, inputs], or for a stack, [experts, outputs, inputs]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class ReferenceOperations:
    def __init__(self, batch: Batch, pools: Pools, device: str) -> None:
        self.batch = batch
        self.pools = pools
        self.device = device

    def embed(self, table: Dense, scale: float = 1.0) -> Tensor:
        return table.weight[self._tensor(self.batch.tokens)] * scale

    def angles(self, frequencies: Tensor) -> Tensor:
        angles = torch.outer(self._tensor(self.batch.positions).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def norm_linear(self, x: Tensor, norm: Norm, matrix: Dense) -> Tensor:
        return matrix(rms_norm(x, norm))

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Dense) -> Tensor:
        gate, up = self.norm_linear(x, norm, gate_up).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def norm_geglu(self, x: Tensor, norm: Norm, gate_up: Dense) -> Tensor:
        gate, up = self.norm_linear(x, norm, gate_up).chunk(2, dim=-1)
        return functional.gelu(gate, approximate="tanh") * up

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Dense) -> Tensor:
        return residual + matrix(x)

    def add_normed_linear(self, residual: Tensor, x: Tensor, matrix: Dense, norm: Norm) -> Tensor:
        return residual + rms_norm(matrix(x), norm)

    def add_experts(self, residual: Tensor, experts: Experts[Dense]) -> Tensor:
        x = rms_norm(residual, experts.norm)
        shares, chosen = experts.router(x).float().softmax(dim=-1).topk(experts.chosen)
        if experts.renormalized:
            shares /= shares.sum(dim=-1, keepdim=True)
        total = residual.to(torch.float32, copy=True)
        for expert in torch.unique(chosen).tolist():
            rows, choices = torch.where(chosen == expert)
            gate, up = functional.linear(x[rows], experts.gate_up.weight[expert]).chunk(2, dim=-1)
            output = functional.linear(functional.silu(gate) * up, experts.down.weight[expert])
            total[rows] += shares[rows, choices, None] * output
        return total.to(residual.dtype)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def rotate_and_store(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        pool: KVPool = self.pools[attention.component]
        heads = torch.unflatten(qkv, 1, (-1, pool.shape.head_dim))
        queries, keys, values = heads.tensor_split([pool.shape.heads, -pool.shape.kv_heads], dim=1)
        if attention.head_norms:
            queries, keys = map(rms_norm, (queries, keys), attention.head_norms)
        if angles is not None:
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        slots = self._tensor(self.batch.slots(attention.component))
        stored = torch.stack([keys, values], dim=2)
        if pool.is_fp8:
            stored = to_e4m3(stored)
        pool.storage[:, attention.layer][slots // PAGE_TOKENS, :, slots % PAGE_TOKENS] = stored
        return queries.flatten(1)

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        output = torch.empty_like(queries)
        for first, end in pairwise(self.batch.sequence_bounds()):
            for start in range(first, end, ATTENTION_BLOCK):
                rows = slice(start, min(start + ATTENTION_BLOCK, end))
                output[rows] = self._attend_block(queries, rows, attention)
        return output

    def _attend_block(self, queries: Tensor, rows: slice, attention: Attention) -> Tensor:
        pool: KVPool = self.pools[attention.component]
        shape, positions = pool.shape, self.batch.positions[rows]
        length = int(positions[-1]) + 1
        window = shape.window or length
        seen = torch.arange(max(0, int(positions[0]) - window + 1), length, device=self.device)
        table = self.batch.tables(attention.component)[self.batch.sequences[rows.start]]
        pages = self._tensor(table)[seen // PAGE_TOKENS]
        stored = pool.storage[:, attention.layer][pages, :, seen % PAGE_TOKENS]
        if pool.is_fp8:
            stored = from_e4m3(stored, queries.dtype)
        keys, values = stored.transpose(0, 1)[None].unbind(3)
        # Heads that share KV become extra rows: with `enable_gqa`, a GPU would store every score.
        q_per_kv = shape.heads // shape.kv_heads
        heads = queries[rows].view(-1, shape.kv_heads, q_per_kv, shape.head_dim).transpose(0, 1)
        ages = self._tensor(positions)[:, None] - seen
        visible = ((ages >= 0) & (ages < window)).repeat_interleave(q_per_kv, dim=0)
        attended = functional.scaled_dot_product_attention(
            heads.flatten(1, 2)[None], keys, values, visible, scale=attention.scale
        )
        return attended.reshape(heads.shape).transpose(0, 1).flatten(1)

    def scan(self, projected: Tensor, mamba: Mamba) -> Tensor:
        return self._recur(projected, mamba.layer, partial(recurrences.mamba, mamba))

    def delta_rule(self, projected: Tensor, scalars: Tensor, layer: DeltaNet) -> Tensor:
        both = torch.cat([projected, scalars], dim=1)
        return self._recur(both, layer.layer, partial(recurrences.delta_net, layer))

    def _recur(
        self, projected: Tensor, layer: int, block: Callable[[StateShape, Tensor, Tensor], Tensor]
    ) -> Tensor:
        pool: StatePool = self.pools[STATE]
        output = projected.new_empty(len(projected), pool.shape.inner)
        spans = pairwise(self.batch.sequence_bounds())
        for (first, end), (read, written) in zip(spans, self.batch.state_slots(), strict=True):
            state = pool.storage[written, layer]
            state[:] = 0 if read == ZERO_STATE else pool.storage[read, layer]
            for start in range(first, end, SCAN_BLOCK):
                rows = slice(start, min(start + SCAN_BLOCK, end))
                output[rows] = block(pool.shape, projected[rows].float(), state)
        return output

    def token_ids(self) -> Tensor:
        return self._tensor(self.batch.tokens)

    def compress(self, inputs: Tensor, compressor: Compressor, frequencies: Tensor) -> None:
        compressed_attention.compress(self.batch, self.pools, inputs, compressor, frequencies)

    def attend_compressed(
        self, queries: Tensor, keys: Tensor, layer: CompressedAttention, index: Tensor | None
    ) -> Tensor:
        return compressed_attention.attend(self.batch, self.pools, queries, keys, layer, index)

    def keep_sampled(self, *activations: Tensor) -> list[Tensor]:
        rows = self._tensor(self.batch.sampled)
        self.batch = self.batch.only_sampled()
        return [x[rows] for x in activations]

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.device)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error in a row, relative to that row. It is NaN if any number is."""
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon).to(x.dtype)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


class TorchPools:
    """The part of a back end that keeps its pools in the reference's layout."""

    name: str

    def __init__(
        self, dtype: torch.dtype = torch.float32, device: str = "cpu", kv_dtype: KVDType = "auto"
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.kv_dtype = kv_dtype
        numbers = str(dtype).removeprefix("torch.") + (", fp8 KV" if kv_dtype == "fp8" else "")
        self.description = f"{self.name} on {device}, {numbers}"
        self.format = f"torch-1, {numbers}"

    def new_pool(self, shape: AttentionShape, pages: int) -> KVPool:
        size = (pages, shape.layers, shape.kv_heads, PAGE_TOKENS, 2, shape.head_dim)
        dtype = torch.uint8 if self.kv_dtype == "fp8" else self.dtype
        return KVPool(shape, torch.empty(size, dtype=dtype, device=self.device))

    def new_state_pool(self, shape: StateShape, slots: int) -> StatePool:
        size = (slots, shape.layers, shape.layer_floats)
        return StatePool(shape, torch.empty(size, dtype=torch.float32, device=self.device))

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)


class ReferenceBackend(TorchPools):
    name = "plain torch"
    lacks: ClassVar[frozenset[str]] = frozenset()

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        quantization: Quantization = "none",
    ) -> Dense:
        if quantization != "none":
            weight = quantize(weight.to(self.device), quantization)
        return Dense(self._copy(dequantize(weight)), None if bias is None else self._copy(bias))

    def stack(self, matrices: Sequence[Dense]) -> Dense:
        return Dense(torch.stack([matrix.weight for matrix in matrices]), None)

    def compile(self, forward: Callable[[Operations[Tensor, Dense]], Tensor]) -> CompiledModel:
        return lambda batch, pools: forward(ReferenceOperations(batch, pools, self.device)).float()
