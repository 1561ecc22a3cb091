"""Granite: Llama with four multipliers. MoE adds experts, and Granite 4 adds Mamba-2 layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch

from ace_kernels import FULL, STATE, StateShape
from ace_kernels.interface import Mamba, Matrix
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.experts import ExpertNames, describe_experts
from workers.engine.models.families.llama import Llama
from workers.engine.models.layers import Mixer
from workers.engine.models.rope import Rope
from workers.engine.models.settings import Settings, invalid

# transformers writes infinity in either way.
NO_STEP_LIMIT = (None, [0, float("inf")], [0, {"__float__": "Infinity"}])


class Granite(Llama[Matrix]):
    model_type = "granite"
    defaults: ClassVar[dict[str, Any]] = Llama.defaults | {"intermediate_size": 11_008}

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        return replace(
            super().describe(architecture, settings),
            attention_scale=settings.number("attention_multiplier", 1),
            embedding_scale=settings.number("embedding_multiplier", 1),
            residual_scale=settings.number("residual_multiplier", 1),
            logit_scale=1 / settings.number("logits_scaling", 1),
        )


class GraniteMoe(Granite[Matrix]):
    model_type = "granitemoe"
    defaults: ClassVar[dict[str, Any]] = Granite.defaults | {"num_experts_per_tok": 2}
    expert_names = ExpertNames(
        "block_sparse_moe", "router.layer", ("input_linear.weight", "output_linear.weight")
    )

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        config = super().describe(architecture, settings)
        shared_size = settings.count("shared_intermediate_size", 0, least=0)
        if settings.count("num_local_experts", 8, least=0) == 0:
            return replace(config, intermediate_size=settings.count("shared_intermediate_size"))
        return replace(config, experts=describe_experts(settings, "intermediate_size", shared_size))

    def feed_forward(self, layer: str, inner: int) -> tuple[Matrix, Matrix]:
        both = {f"{layer}.shared_mlp.input_linear": 2 * inner}
        gate_up = self.weights.matrix(self.config.hidden_size, both, gated=True)
        return gate_up, self.output(f"{layer}.shared_mlp.output_linear", inner)


class GraniteHybrid(GraniteMoe[Matrix]):
    model_type = "granitemoehybrid"
    defaults: ClassVar[dict[str, Any]] = GraniteMoe.defaults | {"shared_intermediate_size": 1024}
    layer_types: ClassVar[dict[str, str]] = {
        "attention": FULL,
        "full_attention": FULL,
        "mamba": STATE,
        "linear_attention": STATE,
    }

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        if settings.values.get("time_step_limit") not in NO_STEP_LIMIT:
            raise unsupported("The setting time_step_limit", "a model without it")
        config = super().describe(architecture, settings)
        shapes = dict(config.shapes)
        if STATE in config.layers:
            shapes[STATE] = _state_shape(settings, config.layers.count(STATE))
        return replace(config, shapes=shapes)

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        return STATE

    @classmethod
    def ropes(cls, settings: Settings, head_dim: int) -> Mapping[str, Rope]:
        rotated = settings.text("position_embedding_type", "nope") == "rope"
        return super().ropes(settings, head_dim) if rotated else {}

    def mixer(self, layer: str, component: str, index: int) -> tuple[Mixer, Matrix, Matrix]:
        if component != STATE:
            return super().mixer(layer, component, index)
        name, shape, weights = f"{layer}.mamba", self.config.state, self.weights
        taps = weights.tensors.read(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)
        conv_bias = torch.zeros(shape.channels)
        if f"{name}.conv1d.bias" in weights.tensors:
            conv_bias = weights.tensors.read(f"{name}.conv1d.bias", shape.channels)
        mamba = Mamba(
            layer=index,
            taps=weights.place(taps[:, 0].T),
            conv_bias=weights.place(conv_bias),
            dt_bias=weights.vector(f"{name}.dt_bias", shape.heads),
            decay=-weights.vector(f"{name}.A_log", shape.heads).exp(),
            skip=weights.vector(f"{name}.D", shape.heads),
            norm=self.norm(f"{name}.norm", shape.inner),
        )
        into = weights.matrix(self.config.hidden_size, {f"{name}.in_proj": shape.projected})
        return mamba, into, self.output(f"{name}.out_proj", shape.inner)


def _state_shape(settings: Settings, layers: int) -> StateShape:
    inner = settings.count("mamba_expand", 2) * settings.count("hidden_size")
    heads, groups = settings.count("mamba_n_heads", 128), settings.count("mamba_n_groups", 1)
    if inner % heads or heads % groups:
        raise invalid(f"{inner} channels do not divide into {heads} Mamba heads in {groups} groups")
    state_dim, taps = settings.count("mamba_d_state", 256), settings.count("mamba_d_conv", 4, 2)
    return StateShape(layers, heads, inner // heads, groups, state_dim, taps)
