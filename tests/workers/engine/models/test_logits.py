"""Logits agree with transformers', for a real model and for each family and kind of checkpoint."""

import pydoc_data.topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from tests.workers.engine.models.peer import our_logits, save_randomized, save_tiny, their_logits
from tests.workers.engine.models.tiny import EXPERTS, FAMILIES, SIZES, edit_config, save_chat_model
from workers.engine.models import load_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256}
TUNED_YARN = YARN | {"beta_fast": 8, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
VARIANTS = {
    **{family: {"family": family} for family in FAMILIES},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard_size": "20KB"},
    "bfloat16 weights": {"dtype": "bfloat16"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim": {"head_dim": 34},
    "odd": {"hidden_size": 30, "num_attention_heads": 5, "num_key_value_heads": 1},
    "one layer": {"num_hidden_layers": 1, "num_key_value_heads": 4},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e2}},
    "llama3 rope": {"rope_parameters": LLAMA3 | {"rope_theta": 5e2}},
    "yarn": {"family": "qwen3", "rope_parameters": YARN | {"rope_theta": 5e2}},
    "tuned yarn": {"rope_parameters": TUNED_YARN | {"rope_theta": 5e2}},
    "mistral without a window": {"family": "mistral", "sliding_window": None},
    "qwen2 with a window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "gemma3 with scaled rope": {
        "family": "gemma3",
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "granite with rope, groups and biases": {
        "family": "granite",
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_d_conv": 3,
        "mamba_proj_bias": True,
        "mamba_conv_bias": False,
        "tie_word_embeddings": True,
    },
    "granite without attention": {"family": "granite", "layer_types": ["mamba"] * 3},
    "granite with experts": {"family": "granite", **EXPERTS},
    "granite moe with a shared expert": {
        "family": "granite_moe",
        "model_type": "granitemoeshared",
        "shared_intermediate_size": 33,
    },
    "qwen3 moe with a dense layer, and shares of all experts": {
        "family": "qwen3_moe",
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
    },
    "deepseek with yarn, and the published ratios": {
        "family": "deepseek_v4",
        "layer_types": None,
        "compress_rates": None,
        "compress_ratios": [4, 128, 4],
        "rope_parameters": YARN,
    },
    "qwen3.5 with yarn and biases": {
        "family": "qwen3_5",
        "rope_parameters": YARN | {"rope_theta": 5e2, "partial_rotary_factor": 0.5},
        "attention_bias": True,
    },
}


def assert_agrees(folder):
    expected = their_logits(folder)
    for dtype, tolerance in (("float32", 1e-4), ("auto", 2e-2)):
        model = load_model(folder, dtype=dtype, threads=1, device="cpu")
        torch.testing.assert_close(our_logits(model), expected, atol=tolerance, rtol=0)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models(tmp_path, variant):
    model = assert_agrees(save_tiny(tmp_path, **VARIANTS[variant]))
    assert ("fallback" in model.backend) == ("deepseek" in variant)
    assert ("lack attend_compressed" in model.backend) == ("deepseek" in variant)


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2}])
def test_the_config_spelling_of_transformers_4(tmp_path, scaling):
    edit_config(save_tiny(tmp_path), rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert_agrees(tmp_path)


def test_gemma_in_the_config_spelling_of_transformers_4(tmp_path):
    rope = {"rope_theta": 500, "rope_local_base_freq": 50}
    scaling = {"rope_type": "linear", "factor": 8.0}
    assert_agrees(save_chat_model(tmp_path, "gemma3", rope_scaling=scaling, **rope))


def test_the_language_model_of_a_gemma_that_also_reads_images(tmp_path):
    text = SIZES | FAMILIES["gemma3"] | {"vocab_size": 101}
    sizes = ("hidden_size", "intermediate_size", "image_size", "patch_size")
    vision = dict.fromkeys(sizes, 8) | {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    assert_agrees(save_randomized(Gemma3ForConditionalGeneration(config), tmp_path))


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_language_model_of_a_qwen_that_also_reads_images(tmp_path, family, tied):
    text = SIZES | FAMILIES[family] | {"vocab_size": 101, "tie_word_embeddings": tied}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    assert_agrees(save_randomized(AutoModelForImageTextToText.from_config(config), tmp_path))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_experts_that_are_stacked_in_one_tensor(tmp_path, family):
    folder = save_chat_model(tmp_path, family)
    assert any(
        name.endswith("experts.down_proj") for name in load_file(folder / "model.safetensors")
    )
    assert_agrees(folder)


def test_tied_weights_saved_under_the_name_of_the_head(tmp_path):
    path = save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    assert_agrees(tmp_path)


@pytest.mark.parametrize("differs", [False, True])
def test_a_checkpoints_own_head_is_used_though_the_config_ties_it(tmp_path, differs):
    path = save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    embedding = tensors["model.embed_tokens.weight"]
    save_file(
        tensors | {"lm_head.weight": embedding.flip(0) if differs else embedding.clone()}, path
    )
    assert assert_agrees(tmp_path).config.tied_embeddings != differs


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite", "qwen3_5_moe"])
def test_without_a_compiler(tmp_path, monkeypatch, family):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert "torch on cpu" in assert_agrees(save_tiny(tmp_path, family)).backend


def test_a_real_model_on_real_text(model_folder):
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokens = np.array(tokenizer.encode(pydoc_data.topics.topics["execmodel"]).ids[:300])
    expected = their_logits(model_folder, tokens, last=16)

    exact = load_model(model_folder, dtype="float32", threads=2, device="cpu")
    torch.testing.assert_close(our_logits(exact, tokens, last=16), expected, atol=5e-4, rtol=0)

    default = load_model(model_folder, threads=2, device="cpu")
    p = expected.double().log_softmax(-1)
    q = our_logits(default, tokens, last=16).double().log_softmax(-1)
    assert (p.exp() * (p - q)).sum(-1).mean() < 1e-4
