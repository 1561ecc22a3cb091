"""Qwen2 and 2.5: Llama, with an optional window in the upper layers. Qwen3 norms its heads."""

from typing import Any, ClassVar

from ace_kernels import FULL, WINDOW
from ace_kernels.interface import Matrix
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
