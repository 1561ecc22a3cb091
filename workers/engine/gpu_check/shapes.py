"""Models of real shapes, and small ones for trying the check itself in Triton's interpreter."""

from typing import Any

from workers.engine.models import ModelConfig
from workers.engine.models.families import describe
from workers.engine.models.settings import Settings

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def _model(model_type: str, *sizes: int, **more: Any) -> ModelConfig:
    named = {"model_type": model_type, "max_position_embeddings": 131_072}
    return describe(Settings(named | dict(zip(SIZES, sizes, strict=True)) | more))


REAL = {  # The first is the one that is timed.
    "Llama 8B": _model("llama", 128_256, 4096, 14_336, 32, 32, 8, rope_theta=500_000),
    "Llama 135M": _model("llama", 49_152, 576, 1536, 30, 9, 3, tie_word_embeddings=True),
    "Qwen3 0.6B, published in FP8": _model(
        *("qwen3", 151_936, 1024, 3072, 28, 16, 8),
        head_dim=128,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "Gemma 1B": _model(
        *("gemma3_text", 262_144, 1152, 6912, 26, 4, 1),
        sliding_window=512,
        tie_word_embeddings=False,  # Tied random weights would drown every error in one logit.
    ),
    "Granite 350M": _model(
        *("granitemoehybrid", 100_352, 768, 2048, 32, 12, 4),
        layer_types=[*["mamba"] * 7, "attention"] * 4,
        num_local_experts=0,
        shared_intermediate_size=2048,
        mamba_n_heads=48,
        mamba_d_state=128,
        attention_multiplier=1 / 8,
    ),
    # Its 35B model's layers, but 4 of the 40.
    "Qwen3.5 MoE": _model(
        "qwen3_5_moe_text", 248_320, 2048, 512, 4, 16, 2, moe_intermediate_size=512
    ),
}
SMALL = {"Llama tiny": _model("llama", 64, 32, 32, 1, 2, 1)}
