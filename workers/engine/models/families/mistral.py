"""Mistral: Llama, with an optional sliding window in every layer."""

from typing import Any, ClassVar

from ace_kernels import FULL, WINDOW
from ace_kernels.interface import Matrix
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
