"""Qwen2 and 2.5: Llama, with an optional window in the upper layers. Qwen3 norms its heads."""

from dataclasses import replace
from typing import Any, ClassVar

from ace_kernels import FULL, WINDOW
from ace_kernels.interface import Matrix
from workers.engine.models.config import ModelConfig
from workers.engine.models.experts import describe_experts
from workers.engine.models.families.llama import Llama
from workers.engine.models.settings import Settings


class Qwen2(Llama[Matrix]):
    model_type = "qwen2"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }
    layer_types: ClassVar[dict[str, str]] = {"full_attention": FULL, "sliding_attention": WINDOW}

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        sliding = settings.flag("use_sliding_window") and "sliding_window" in settings
        return WINDOW if sliding and index >= settings.count("max_window_layers", 28, 0) else FULL


class Qwen3(Qwen2[Matrix]):
    model_type = "qwen3"
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}
    head_norms = True


class Qwen3Moe(Qwen2[Matrix]):
    model_type = "qwen3_moe"
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    head_norms = True

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        config = super().describe(architecture, settings)
        listed, step = settings.names("mlp_only_layers"), settings.count("decoder_sparse_step", 1)
        dense = (n for n in range(len(config.layers)) if str(n) in listed or (n + 1) % step)
        experts = replace(
            describe_experts(settings, "moe_intermediate_size"),
            renormalized=settings.flag("norm_topk_prob"),
            dense_layers=frozenset(dense),
        )
        return replace(config, experts=experts)

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        sliding = settings.flag("use_sliding_window") and "sliding_window" in settings
        return WINDOW if sliding else FULL
