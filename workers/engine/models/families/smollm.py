"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any, ClassVar

from ace_kernels import FULL
from ace_kernels.interface import Matrix
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.families.llama import Llama
from workers.engine.models.settings import Settings, invalid


class SmolLM3(Llama[Matrix]):
    model_type = "smollm3"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    layer_types: ClassVar[dict[str, str]] = {"full_attention": FULL}

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        if settings.flag("use_sliding_window"):
            raise unsupported("SmolLM3 with a sliding window", "a model without it")
        config = super().describe(architecture, settings)
        count, interval = len(config.layers), settings.count("no_rope_layer_interval", 4)
        unrotated = set(range(interval - 1, count, interval))
        # Despite its name, this list has a 1 for each layer that rotates.
        if rotates := settings.names("no_rope_layers"):
            if len(rotates) < count or set(rotates) - {"0", "1"}:
                raise invalid(f"no_rope_layers must hold a 0 or a 1 for each of {count} layers")
            unrotated = {n for n in range(count) if rotates[n] == "0"}
        return replace(config, unrotated_layers=frozenset(unrotated))
