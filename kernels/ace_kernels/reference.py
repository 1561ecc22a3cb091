"""The operations in plain torch: the definition that the tuned back ends are held to."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ace_kernels.batch import PAGE_TOKENS, ZERO_STATE, Batch, Indices
from ace_kernels.interface import Attention, CompiledModel, Mamba, Norm, Operations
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
    weight: Tensor  # [outputs, inputs]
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
        return matrix(_norm(x, norm))

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Dense) -> Tensor:
        gate, up = self.norm_linear(x, norm, gate_up).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def norm_geglu(self, x: Tensor, norm: Norm, gate_up: Dense) -> Tensor:
        gate, up = self.norm_linear(x, norm, gate_up).chunk(2, dim=-1)
        return functional.gelu(gate, approximate="tanh") * up

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Dense) -> Tensor:
        return residual + matrix(x)

    def add_normed_linear(self, residual: Tensor, x: Tensor, matrix: Dense, norm: Norm) -> Tensor:
        return residual + _norm(matrix(x), norm)

    def rotate_and_store(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        pool: KVPool = self.pools[attention.component]
        heads = torch.unflatten(qkv, 1, (-1, pool.shape.head_dim))
        queries, keys, values = heads.tensor_split([pool.shape.heads, -pool.shape.kv_heads], dim=1)
        if attention.head_norms:
            queries, keys = map(_norm, (queries, keys), attention.head_norms)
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
        pool: StatePool = self.pools[STATE]
        output = projected.new_empty(len(projected), pool.shape.inner)
        spans = pairwise(self.batch.sequence_bounds())
        for (first, end), (read, written) in zip(spans, self.batch.state_slots(), strict=True):
            state = pool.storage[written, mamba.layer]
            state[:] = 0 if read == ZERO_STATE else pool.storage[read, mamba.layer]
            for start in range(first, end, SCAN_BLOCK):
                rows = slice(start, min(start + SCAN_BLOCK, end))
                output[rows] = _scan_block(projected[rows].float(), state, mamba, pool.shape)
        return output

    def keep_sampled(self, *activations: Tensor) -> list[Tensor]:
        rows = self._tensor(self.batch.sampled)
        self.batch = self.batch.only_sampled()
        return [x[rows] for x in activations]

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.device)


def _norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon).to(x.dtype)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def _scan_block(projected: Tensor, state: Tensor, mamba: Mamba, shape: StateShape) -> Tensor:
    """Scan a block, and update `state`: [heads, head_dim, state_dim], then [taps - 1, channels]."""
    rows, split = len(projected), shape.inner * shape.state_dim
    matrices = state[:split].view(shape.heads, shape.head_dim, shape.state_dim)
    history = state[split:].view(shape.taps - 1, shape.channels)
    gate, channels, step = projected.tensor_split([shape.inner, -shape.heads], dim=1)

    inputs = torch.cat([history, channels])
    history.copy_(inputs[rows:])
    convolved = (inputs.unfold(0, shape.taps, 1) * mamba.taps.T).sum(-1) + mamba.conv_bias
    x, shared = functional.silu(convolved).tensor_split([shape.inner], dim=1)
    x = x.view(rows, shape.heads, shape.head_dim)
    shared = shared.view(rows, 2, shape.groups, shape.state_dim)
    b, c = shared.repeat_interleave(shape.heads // shape.groups, dim=2).unbind(1)

    dt = functional.softplus(step + mamba.dt_bias)
    log_decay = (dt * mamba.decay).double().cumsum(0).T  # Large sums are subtracted below.
    # kept[h, t, s] is how much of token s remains in head h's state at token t.
    kept = (log_decay[:, :, None] - log_decay[:, None]).float().exp().tril() * dt.T[:, None]
    carried = log_decay.float().exp()
    y = torch.einsum("hts,shp->thp", kept * torch.einsum("thn,shn->hts", c, b), x)
    y += torch.einsum("thn,hpn->thp", c, matrices) * carried.T[..., None] + mamba.skip[:, None] * x
    matrices *= carried[:, -1, None, None]
    matrices += torch.einsum("shp,shn->hpn", x * kept[:, -1].T[..., None], b)

    groups = (y.flatten(1) * functional.silu(gate)).view(rows, shape.groups, -1)
    normed = functional.rms_norm(groups, groups.shape[-1:], eps=mamba.norm.epsilon)
    return normed.flatten(1) * mamba.norm.weight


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

    def compile(self, forward: Callable[[Operations[Tensor, Dense]], Tensor]) -> CompiledModel:
        return lambda batch, pools: forward(ReferenceOperations(batch, pools, self.device)).float()
