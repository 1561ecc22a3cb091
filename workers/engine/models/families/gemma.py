"""Gemma 3's language model: five sliding layers to a full one, and norms around each block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ace_kernels import FULL, WINDOW
from ace_kernels.interface import Matrix
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.families.llama import Llama
from workers.engine.models.layers import Layer
from workers.engine.models.rope import Rope, read_rope
from workers.engine.models.settings import Settings

UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class Gemma3(Llama[Matrix]):
    model_type = "gemma3_text"
    # Checkpoints with a vision tower leave most of these out.
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    layer_types: ClassVar[dict[str, str]] = {"full_attention": FULL, "sliding_attention": WINDOW}
    activation = "gelu"
    activation_key = "hidden_activation"
    head_norms = True
    layouts = (
        ("model", "lm_head"),
        ("language_model.model", "language_model.lm_head"),
        ("model.language_model", "lm_head"),
    )

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        for key in filter(settings.values.get, UNSUPPORTED):
            raise unsupported(f"The setting {key}", "a model without it")
        return replace(
            super().describe(architecture, settings),
            attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
            embedding_scale=settings.count("hidden_size") ** 0.5,
            norm_offset=1.0,
            overflows_float16=True,
        )

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        return WINDOW if (index + 1) % settings.count("sliding_window_pattern", 6) else FULL

    @classmethod
    def ropes(cls, settings: Settings, head_dim: int) -> Mapping[str, Rope]:
        """Sliding layers have a RoPE base of their own, and ignore `rope_scaling`."""
        by_type = settings.section("rope_parameters").section
        full = {"rope_theta": settings.number("rope_theta", 1e6)} | by_type("full_attention").values
        full |= settings.section("rope_scaling").values
        sliding = {"rope_theta": settings.number("rope_local_base_freq", 1e4)}
        sliding |= by_type("sliding_attention").values
        return {
            component: read_rope(Settings(settings.values | {"rope_scaling": rope}), head_dim)
            for component, rope in ((FULL, full), (WINDOW, sliding))
        }

    def layer(self, name: str, number: int) -> Layer[Matrix]:
        """In this family, `post_attention_layernorm` is what its name says."""
        layer = super().layer(name, number)
        assert layer.feed_forward is not None
        mixing = replace(layer.mixing, output_norm=layer.feed_forward.norm)
        before, after = (self.norm(f"{name}.{x}_feedforward_layernorm") for x in ("pre", "post"))
        feed_forward = replace(layer.feed_forward, norm=before, output_norm=after)
        return replace(layer, mixing=mixing, feed_forward=feed_forward)
