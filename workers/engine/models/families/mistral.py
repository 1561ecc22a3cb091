"""Mistral: Llama, with an optional sliding window in every layer. Mixtral adds experts."""

from dataclasses import replace
from typing import Any, ClassVar

from ace_kernels import FULL, WINDOW
from ace_kernels.interface import Matrix
from workers.engine.models.config import ModelConfig
from workers.engine.models.experts import ExpertNames, describe_experts
from workers.engine.models.families.llama import Llama
from workers.engine.models.settings import Settings


class Mistral(Llama[Matrix]):
    model_type = "mistral"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    layer_types: ClassVar[dict[str, str]] = {"full_attention": FULL, "sliding_attention": WINDOW}

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        max_positions = settings.count("max_position_embeddings")
        return WINDOW if settings.count("sliding_window", max_positions) < max_positions else FULL


class Mixtral(Mistral[Matrix]):
    model_type = "mixtral"
    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 2,
    }
    expert_names = ExpertNames("block_sparse_moe", separate=("w1", "w3", "w2"))

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        experts = describe_experts(settings, "intermediate_size")
        return replace(super().describe(architecture, settings), experts=experts)
