"""The Llama family, defined once over the fused operations of `kernels`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

import torch

from kernels.interface import Backend, Matrix, Norm, Operations, Rows
from workers.engine.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from workers.engine.models.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Llama(Generic[Rows, Matrix]):
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, backend: Backend[Rows, Matrix]
    ) -> None:
        self._config, self._checkpoint, self._backend = config, checkpoint, backend
        hidden, vocab = config.hidden_size, config.vocab_size
        tied = config.tied_embeddings
        # Of two tied tensors, a checkpoint may keep either.
        only_head = tied and "model.embed_tokens.weight" not in checkpoint
        table = "lm_head" if only_head else "model.embed_tokens"
        self.embedding = self._matrix("", hidden, {table: vocab})
        self.frequencies = config.rope.frequencies(config.attention.head_dim).to(backend.device)
        self.layers = [self._layer(f"model.layers.{n}.") for n in range(config.attention.layers)]
        self.final_norm = self._norm("model.norm")
        self.head = self.embedding if tied else self._matrix("", hidden, {"lm_head": vocab})

    def forward(self, ops: Operations[Rows, Matrix]) -> Rows:
        hidden = ops.embed(self.embedding)
        angles = ops.angles(self.frequencies)
        for index, layer in enumerate(self.layers):
            qkv = ops.norm_linear(hidden, layer.attention_norm, layer.qkv)
            queries = ops.rotate_and_store(qkv, angles, index)
            if layer is self.layers[-1]:
                # Every row's KV is stored by now, so the rest serves only the logits.
                hidden, queries = ops.keep_sampled(hidden, queries)
            hidden = ops.add_linear(hidden, ops.attend(queries, index), layer.output)
            gated = ops.norm_swiglu(hidden, layer.mlp_norm, layer.gate_up)
            hidden = ops.add_linear(hidden, gated, layer.down)
        return ops.norm_linear(hidden, self.final_norm, self.head)

    def _layer(self, prefix: str) -> Layer[Matrix]:
        shape = self._config.attention
        hidden, inner = self._config.hidden_size, self._config.intermediate_size
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        attention, mlp = f"{prefix}self_attn.", f"{prefix}mlp."
        return Layer(
            attention_norm=self._norm(f"{prefix}input_layernorm"),
            qkv=self._matrix(attention, hidden, {"q_proj": q, "k_proj": kv, "v_proj": kv}),
            output=self._matrix(attention, q, {"o_proj": hidden}),
            mlp_norm=self._norm(f"{prefix}post_attention_layernorm"),
            gate_up=self._matrix(mlp, hidden, {"gate_proj": inner, "up_proj": inner}, gated=True),
            down=self._matrix(mlp, inner, {"down_proj": hidden}),
        )

    def _norm(self, name: str) -> Norm:
        weight = self._checkpoint.read(f"{name}.weight", self._config.hidden_size)
        weight = weight.to(self._backend.device, torch.float32, copy=True)
        return Norm(weight, self._config.norm_epsilon)

    def _matrix(
        self, prefix: str, inputs: int, outputs: dict[str, int], *, gated: bool = False
    ) -> Matrix:
        """Stack the projections that share an input, so that one multiply serves them all."""
        read = self._checkpoint.read
        parts = {prefix + name: rows for name, rows in outputs.items()}
        weights = [read(f"{name}.weight", rows, inputs) for name, rows in parts.items()]
        bias = None
        if any(f"{name}.bias" in self._checkpoint for name in parts):
            bias = torch.cat([read(f"{name}.bias", rows) for name, rows in parts.items()])
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self._backend.pack(weight, bias, gated=gated)
