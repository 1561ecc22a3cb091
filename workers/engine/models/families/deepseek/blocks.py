"""DeepSeek V4's blocks. The residual is several streams: [rows, streams, hidden]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ace_kernels.interface import CompressedAttention, CompressedOperations, Compressor, Norm
from ace_kernels.reference import rms_norm

Ops = CompressedOperations[Any]


@dataclass(frozen=True, slots=True)
class HyperConnection:
    """Learned weights with which a block reads the streams, writes to them, and mixes them."""

    projection: Tensor  # Its rows give the reading, then any writing and mixing.
    bias: Tensor
    scales: Tensor  # One for each of those parts.
    norm_epsilon: float
    epsilon: float
    rounds: int  # Of Sinkhorn's algorithm, which makes the mixing's rows and columns sum to one.

    def logits(self, streams: Tensor) -> list[Tensor]:
        flat, count = streams.flatten(1), streams.shape[1]
        mixed = functional.rms_norm(flat, flat.shape[1:], eps=self.norm_epsilon) @ self.projection.T
        parts, biases = (each.tensor_split([count, 2 * count], -1) for each in (mixed, self.bias))
        return [
            x * scale + bias for x, scale, bias in zip(parts, self.scales, biases, strict=False)
        ]

    def read(self, streams: Tensor) -> Tensor:
        weights = self.logits(streams)[0].sigmoid() + self.epsilon
        return (weights[..., None] * streams).sum(dim=1)

    def write(self, streams: Tensor, output: Tensor) -> Tensor:
        _, writing, mixing = self.logits(streams)
        mixing = torch.unflatten(mixing, 1, (streams.shape[1], -1)).softmax(dim=2) + self.epsilon
        for dim in [1, *[2, 1] * (self.rounds - 1)]:
            mixing = mixing / (mixing.sum(dim=dim, keepdim=True) + self.epsilon)
        return 2 * writing.sigmoid()[..., None] * output[:, None] + mixing.mT @ streams


@dataclass(frozen=True, slots=True)
class AttentionBlock:
    layer: CompressedAttention
    query_down: Tensor
    query_norm: Norm
    query_up: Tensor  # [heads, head_dim, rank]
    key: Tensor
    key_norm: Norm
    compressors: Sequence[tuple[Compressor, Tensor]]  # Each with its values' and gates' projection.
    index: tuple[Tensor, Tensor] | None  # The projections of the indexer's queries, and weights.
    output_down: Tensor  # [groups, rank, a group's heads]
    output_up: Tensor

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        latent = rms_norm(x @ self.query_down.T, self.query_norm)
        queries = torch.einsum("tr,hdr->thd", latent, self.query_up)
        queries = functional.rms_norm(queries, queries.shape[-1:], eps=self.query_norm.epsilon)
        for compressor, projection in self.compressors:
            ops.compress(x @ projection.T, compressor, self.layer.frequencies)
        index = None
        if self.index:
            index_queries = torch.einsum("tr,hdr->thd", latent, self.index[0])
            index = torch.cat([index_queries, (x @ self.index[1].T)[..., None]], dim=-1)
        keys = rms_norm(x @ self.key.T, self.key_norm)
        groups = ops.attend_compressed(queries, keys, self.layer, index)
        groups = groups.reshape(len(x), len(self.output_down), -1)
        return torch.einsum("tgd,grd->tgr", groups, self.output_down).flatten(1) @ self.output_up.T


@dataclass(frozen=True, slots=True)
class Expert:
    gate: Tensor
    up: Tensor
    down: Tensor
    limit: float

    def __call__(self, x: Tensor) -> Tensor:
        gate = functional.silu((x @ self.gate.T).clamp(max=self.limit))
        return (gate * (x @ self.up.T).clamp(-self.limit, self.limit)) @ self.down.T


@dataclass(frozen=True, slots=True)
class ExpertsBlock:
    router: Tensor
    choice: Tensor  # Each token id's experts; or in one dimension, a bias to choose by.
    chosen: int
    scale: float
    experts: Sequence[Expert]
    shared: Expert

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        scores = functional.softplus(x @ self.router.T).sqrt()
        if self.choice.dim() == 2:
            chosen = self.choice[ops.token_ids()]
        else:
            chosen = (scores + self.choice).topk(self.chosen).indices
        shares = scores.gather(1, chosen)
        shares *= self.scale / (shares.sum(dim=1, keepdim=True) + 1e-20)
        total = self.shared(x)
        for expert in torch.unique(chosen).tolist():
            rows, choices = torch.where(chosen == expert)
            total.index_add_(0, rows, shares[rows, choices, None] * self.experts[expert](x[rows]))
        return total
