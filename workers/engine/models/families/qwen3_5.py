"""Qwen3.5's language model: three Gated DeltaNet layers to one of gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ace_kernels import FULL, STATE, StateShape
from ace_kernels.interface import Attention, DeltaNet, Matrix, Norm
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.experts import describe_experts
from workers.engine.models.families.llama import ACTIVATIONS, Llama
from workers.engine.models.layers import Layer, Mixer, ResidualBlock
from workers.engine.models.rope import Rope, read_partial_rope
from workers.engine.models.settings import Settings, invalid


class Qwen35(Llama[Matrix]):
    model_type = "qwen3_5_text"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "intermediate_size": 12_288,
    }
    layer_types: ClassVar[dict[str, str]] = {"full_attention": FULL, "linear_attention": STATE}
    layouts = (("model.language_model", "lm_head"), ("model", "lm_head"))

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        gate = settings.text("output_gate_type", "silu")
        if ACTIVATIONS.get(gate) != "silu":
            raise unsupported(f"The output_gate_type {gate!r:.80}", "a model with silu or swish")
        config = super().describe(architecture, settings)
        shapes = dict(config.shapes)
        if STATE in config.layers:
            shapes[STATE] = _state_shape(settings, config.layers.count(STATE))
        return replace(config, shapes=shapes, norm_offset=1.0, gated_attention=True)

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        return STATE if (index + 1) % settings.count("full_attention_interval", 4) else FULL

    @classmethod
    def ropes(cls, settings: Settings, head_dim: int) -> Mapping[str, Rope]:
        """For text, all three axes of its multimodal RoPE hold the same position."""
        return {FULL: read_partial_rope(settings, head_dim)}

    def layer(self, name: str, number: int) -> Layer[Matrix]:
        layer, hidden = super().layer(name, number), self.config.hidden_size
        if isinstance(layer.mixer, DeltaNet):
            scalars = (f"{name}.linear_attn.in_proj_a", f"{name}.linear_attn.in_proj_b")
            gates = self.weights.unquantized(
                hidden, dict.fromkeys(scalars, self.config.state.heads)
            )
        else:
            rows = self._query_rows()
            projection = {f"{name}.self_attn.q_proj": rows.numel()}
            gates = self.weights.matrix(hidden, projection, rows=rows[:, 1].flatten())
        return replace(layer, mixing=replace(layer.mixing, gates=gates))

    def mixer(self, layer: str, component: str, index: int) -> tuple[Mixer, Matrix, Matrix]:
        if component == STATE:
            return self._delta_net(f"{layer}.linear_attn", index)
        return self._attention(f"{layer}.self_attn", index)

    def _query_rows(self) -> Tensor:
        """The rows of `q_proj`, which has each head's query and then that head's gate."""
        shape = self.config.attention()
        return torch.arange(2 * shape.heads * shape.head_dim).view(shape.heads, 2, -1)

    def _attention(self, name: str, index: int) -> tuple[Mixer, Matrix, Matrix]:
        shape, rope = self.config.attention(), self.config.ropes[FULL]
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        order = rope.head_order()
        keys, values = torch.arange(2 * q, 2 * q + 2 * kv).view(2, shape.kv_heads, -1)
        rows = torch.cat([self._query_rows()[:, 0, order], keys[:, order], values]).flatten()
        into = self.weights.matrix(self.config.hidden_size, self.qkv(name, 2 * q, kv), rows=rows)

        def head_norm(part: str) -> Norm:
            norm = self.norm(f"{name}.{part}", shape.head_dim)
            norm.weight[: 2 * rope.rotated_pairs] *= rope.magnitude
            return replace(norm, weight=norm.weight[order])

        norms = head_norm("q_norm"), head_norm("k_norm")
        attention = Attention(FULL, index, self.config.attention_scale, norms)
        return attention, into, self.output(f"{name}.o_proj", q)

    def _delta_net(self, name: str, index: int) -> tuple[Mixer, Matrix, Matrix]:
        shape, weights = self.config.state, self.weights
        # The checkpoint's channels are queries, keys and values. The kernels' are the reverse.
        keys = shape.groups * shape.state_dim
        channels = torch.cat(torch.arange(shape.channels).tensor_split([keys, 2 * keys])[::-1])
        taps = weights.tensors.read(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)
        gain = weights.vector(f"{name}.norm.weight", shape.head_dim)  # It has no offset.
        delta_net = DeltaNet(
            layer=index,
            taps=weights.place(taps[channels, 0].T),
            conv_bias=weights.place(torch.zeros(shape.channels)),
            dt_bias=weights.vector(f"{name}.dt_bias", shape.heads),
            decay=-weights.vector(f"{name}.A_log", shape.heads).exp(),
            norm=Norm(gain.repeat(shape.heads), self.config.norm_epsilon),
        )
        projections = {f"{name}.in_proj_z": shape.inner, f"{name}.in_proj_qkv": shape.channels}
        rows = torch.cat([torch.arange(shape.inner), shape.inner + channels])
        into = weights.matrix(self.config.hidden_size, projections, rows=rows)
        return delta_net, into, self.output(f"{name}.out_proj", shape.inner)


class Qwen35Moe(Qwen35[Matrix]):
    model_type = "qwen3_5_moe_text"
    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        shared_size = settings.count("shared_expert_intermediate_size", 512)
        experts = describe_experts(settings, "moe_intermediate_size", shared_size)
        return replace(super().describe(architecture, settings), experts=experts)

    def shared_expert(self, layer: str, norm: Norm, inner: int) -> ResidualBlock[Matrix]:
        name = f"{layer}.mlp.shared_expert"
        gate = self.weights.unquantized(self.config.hidden_size, {f"{name}_gate": 1})
        return ResidualBlock(norm, *self.mlp(name, inner), gates=gate)


def _state_shape(settings: Settings, layers: int) -> StateShape:
    heads = settings.count("linear_num_value_heads", 32)
    key_heads = settings.count("linear_num_key_heads", 16)
    if heads % key_heads:
        raise invalid(f"{heads} linear value heads cannot share {key_heads} key heads evenly")
    return StateShape(
        layers,
        heads,
        head_dim=settings.count("linear_value_head_dim", 128),
        groups=key_heads,
        state_dim=settings.count("linear_key_head_dim", 128),
        taps=settings.count("linear_conv_kernel_dim", 4, 2),
        delta_rule=True,
    )
