"""Launch the Triton kernels. Nothing here reads a batch's values, so a graph can replay it."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ace_kernels.batch import PAGE_TOKENS
from ace_kernels.gpu import rowwise
from ace_kernels.gpu.expert_layer import add_experts
from ace_kernels.gpu.layer_attention import LayerAttention
from ace_kernels.gpu.matrices import BLOCK, Matrix, gather_rows, whole_row
from ace_kernels.gpu.recurrent_layer import recur
from ace_kernels.gpu.tuning import Tuning
from ace_kernels.interface import Attention, DeltaNet, Experts, Mamba, Norm
from ace_kernels.pools import KVPool, Pools
from ace_kernels.shapes import STATE

ROTATED_HEADS = 8  # The heads that one program rotates.


class TritonOperations:
    def __init__(self, metadata: Mapping[Hashable, Tensor], pools: Pools, tuning: Tuning) -> None:
        self._tuning = tuning
        self._metadata = metadata
        self._pools = pools
        self.sampled_only = False

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        return table.rows(self._metadata["tokens"], scale)

    def angles(self, frequencies: Tensor) -> Tensor:
        positions, half = self._metadata["positions"], len(frequencies)
        output = frequencies.new_empty(len(positions), 2 * half)
        rowwise.angles[len(output),](positions, frequencies, output, half, next_power_of_2(half))
        return output

    def norm_linear(self, x: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        return matrix(_norm(x, norm, torch.empty_like(x), add=False))

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Matrix) -> Tensor:
        return _glu(self.norm_linear(x, norm, gate_up), gelu=False)

    def norm_geglu(self, x: Tensor, norm: Norm, gate_up: Matrix) -> Tensor:
        return _glu(self.norm_linear(x, norm, gate_up), gelu=True)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.add_to(residual, x)

    def add_normed_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Norm) -> Tensor:
        return _norm(matrix(x), norm, residual, add=True)

    def add_experts(self, residual: Tensor, experts: Experts[Matrix]) -> Tensor:
        normed = _norm(residual, experts.norm, torch.empty_like(residual), add=False)
        return add_experts(residual, normed, experts)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        rows, width = x.shape
        rowwise.sigmoid_gate[rows, cdiv(width, BLOCK)](x, gate, gate.shape[1], width, BLOCK)
        return x

    def rotate_and_store(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        pool: KVPool = self._pools[attention.component]
        shape, layer_kv, norms = pool.shape, pool.storage[:, attention.layer], attention.head_norms
        gains = [norm.weight for norm in norms] if norms else [None, None]
        epsilons = [norm.epsilon for norm in norms] if norms else [0.0, 0.0]
        queries = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
        rowwise.rotate_and_store[len(qkv), cdiv(shape.heads + 2 * shape.kv_heads, ROTATED_HEADS)](
            *(qkv, angles, *gains, *epsilons, queries),
            *(layer_kv, self._metadata[attention.component], layer_kv.stride(0)),
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            HALF=shape.head_dim // 2,
            PAGE=PAGE_TOKENS,
            BLOCK_HEADS=ROTATED_HEADS,
            BLOCK_HALF=next_power_of_2(shape.head_dim // 2),
        )
        return queries

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        step = self._metadata, self._pools, self._tuning
        return LayerAttention(attention, *step, sampled_only=self.sampled_only)(queries)

    def scan(self, projected: Tensor, mamba: Mamba) -> Tensor:
        return recur(projected, projected, mamba, self._pools[STATE], self._metadata)

    def delta_rule(self, projected: Tensor, scalars: Tensor, layer: DeltaNet) -> Tensor:
        return recur(projected, scalars, layer, self._pools[STATE], self._metadata)

    def keep_sampled(self, *activations: Tensor) -> list[Tensor]:
        self.sampled_only = True
        return [gather_rows(x, self._metadata["sampled"]) for x in activations]


def _norm(x: Tensor, norm: Norm, output: Tensor, *, add: bool) -> Tensor:
    rows, width = x.shape
    rowwise.rms_norm[rows,](x, norm.weight, output, norm.epsilon, add, width, **whole_row(width))
    return output


def _glu(gate_up: Tensor, *, gelu: bool) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    rowwise.glu[rows, cdiv(width, BLOCK)](gate_up, output, gelu, width, BLOCK)
    return output
