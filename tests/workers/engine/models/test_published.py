"""The configs of published models are understood, as released and as transformers 5 saves them."""

import json

import pytest
from transformers import AutoConfig

from workers.engine.models import ModelError, read_config

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"


def sized(*sizes, kv_heads, longest, **more):
    heads = {"num_key_value_heads": kv_heads, "max_position_embeddings": longest}
    return dict(zip(SIZES.split(), sizes, strict=True)) | heads | more


def named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16"}


LLAMA, MISTRAL = named("LlamaForCausalLM", "llama"), named("MistralForCausalLM", "mistral")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA3 = {"kv_heads": 8, "longest": 131_072, "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}
QWEN = {"rope_theta": 1e6, "use_sliding_window": False, "max_window_layers": 28}
QWEN25 = named("Qwen2ForCausalLM", "qwen2") | QWEN | {"sliding_window": 131_072}
QWEN25 |= sized(152_064, 3584, 18_944, 28, 28, kv_heads=4, longest=32_768)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
GRANITE = named("GraniteMoeHybridForCausalLM", "granitemoehybrid") | sized(
    *(100_352, 2048, 8192, 40, 32),
    kv_heads=8,
    longest=131_072,
    layer_types=["attention" if n % 10 == 5 else "mamba" for n in range(40)],
    shared_intermediate_size=8192,
    num_local_experts=0,
    num_experts_per_tok=0,
    mamba_n_heads=64,
    mamba_d_head=64,
    mamba_d_state=128,
    position_embedding_type="nope",
    rope_scaling=None,
    attention_multiplier=0.015625,
    embedding_multiplier=12,
    residual_multiplier=0.22,
    logits_scaling=8,
    tie_word_embeddings=True,
)

# The config; then billions of parameters in the language model, its context, and its window.
PUBLISHED = {
    "Llama-3.1-8B": (LLAMA | sized(128_256, 4096, 14_336, 32, 32, **LLAMA3), 8.03, 131_072, None),
    "Llama-3.2-1B": (
        LLAMA | sized(128_256, 2048, 8192, 16, 32, **LLAMA3, head_dim=64, tie_word_embeddings=True),
        *(1.24, 131_072, None),
    ),
    "Mistral-7B-v0.1": (
        MISTRAL | sized(32_000, 4096, 14_336, 32, 32, kv_heads=8, longest=32_768),
        *(7.24, 32_768, 4096),
    ),
    "Mistral-Nemo": (
        MISTRAL
        | sized(131_072, 5120, 14_336, 40, 32, kv_heads=8, longest=131_072)
        | {"head_dim": 128, "sliding_window": None, "rope_theta": 1e6},
        *(12.25, 131_072, None),
    ),
    "Qwen2.5-7B": (QWEN25, 7.62, 32_768, None),
    "Qwen2.5-7B with YaRN": (QWEN25 | {"rope_scaling": YARN}, 7.62, 131_072, None),
    "Qwen3-8B": (
        named("Qwen3ForCausalLM", "qwen3")
        | sized(151_936, 4096, 12_288, 36, 32, kv_heads=8, longest=40_960, **QWEN)
        | {"head_dim": 128, "sliding_window": None, "rope_scaling": None},
        *(8.19, 40_960, None),
    ),
    "gemma-3-1b": (
        named("Gemma3ForCausalLM", "gemma3_text")
        | sized(262_144, 1152, 6912, 26, 4, kv_heads=1, longest=32_768, sliding_window=512)
        | {"sliding_window_pattern": 6, "rope_local_base_freq": 10_000, "rope_scaling": None}
        | {"rope_theta": 1_000_000, "attn_logit_softcapping": None},
        *(1.0, 32_768, 512),
    ),
    "gemma-3-4b": (
        named("Gemma3ForConditionalGeneration", "gemma3")
        | {
            "text_config": {
                "model_type": "gemma3_text",
                "hidden_size": 2560,
                "intermediate_size": 10_240,
                "num_hidden_layers": 34,
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
                "sliding_window": 1024,
            }
        },
        *(3.88, 131_072, 1024),
    ),
    "granite-4.0-h-micro": (GRANITE, 3.19, 131_072, None),
    "granite-3.1-1b-a400m": (
        named("GraniteMoeForCausalLM", "granitemoe")
        | sized(49_155, 1024, 512, 24, 16, kv_heads=8, longest=131_072, tie_word_embeddings=True)
        | {"num_local_experts": 32, "num_experts_per_tok": 8, "rope_theta": 1.5e6},
        *(1.33, 131_072, None),
    ),
    "Mixtral-8x7B": (
        named("MixtralForCausalLM", "mixtral")
        | sized(32_000, 4096, 14_336, 32, 32, kv_heads=8, longest=32_768, num_local_experts=8),
        *(46.70, 32_768, None),
    ),
    "Qwen3-30B-A3B": (
        named("Qwen3MoeForCausalLM", "qwen3_moe")
        | sized(151_936, 2048, 6144, 48, 32, kv_heads=4, longest=40_960, head_dim=128)
        | {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
        *(30.53, 40_960, None),
    ),
    "Qwen3.5-35B-A3B": (
        named("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe")
        | {
            "text_config": sized(248_320, 2048, 512, 40, 16, kv_heads=2, longest=262_144)
            | {"num_experts": 256, "moe_intermediate_size": 512, "full_attention_interval": 4}
            | {"rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}}
        },
        *(34.66, 262_144, None),
    ),
    "SmolLM3-3B": (
        named("SmolLM3ForCausalLM", "smollm3")
        | sized(128_256, 2048, 11_008, 36, 16, kv_heads=4, longest=65_536, rope_theta=5e6),
        *(3.08, 65_536, None),
    ),
}


def read(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return read_config(folder)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_in_both_spellings(tmp_path, name):
    settings, billions, context, window = PUBLISHED[name]
    config = read(tmp_path, settings)
    assert config.weight_bytes("bfloat16", device="cuda") / 2e9 == pytest.approx(billions, abs=0.01)
    assert (config.max_model_len, config.window) == (context, window)

    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)  # It spells out every default.
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert read_config(tmp_path) == config


@pytest.mark.parametrize(
    "architecture",
    ["Qwen4ForCausalLM", "Gemma2ForCausalLM", "Qwen3Model", "BertModel"],
)
def test_another_architecture_is_refused_with_the_list_and_the_way_out(tmp_path, architecture):
    with pytest.raises(ModelError, match=f"{architecture}.* Qwen3ForCausalLM, .* vllm"):
        read(tmp_path, QWEN25 | {"architectures": [architecture]})
