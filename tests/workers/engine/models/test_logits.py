"""Logits agree with transformers', for a real model and for each kind of checkpoint."""

import pydoc_data.topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.workers.engine.models.tiny import (
    TOKENS,
    edit_config,
    our_logits,
    save_tiny,
    their_logits,
)
from workers.engine.models import Chunk, load_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard_size": "20KB"},
    "bfloat16 weights": {"dtype": "bfloat16"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim": {"head_dim": 34},
    "odd": {"hidden_size": 30, "num_attention_heads": 5, "num_key_value_heads": 1},
    "one layer": {"num_hidden_layers": 1, "num_key_value_heads": 4},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e2}},
    "llama3 rope": {"rope_parameters": LLAMA3 | {"rope_theta": 5e2}},
    "mistral": {"model_type": "mistral"},
    "qwen2": {"model_type": "qwen2"},
}


def assert_agrees(folder):
    expected = their_logits(folder)
    for dtype, tolerance in (("float32", 5e-5), ("auto", 1e-2)):
        actual = our_logits(load_model(folder, dtype=dtype, threads=2, device="cpu"))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models(tmp_path, variant):
    assert_agrees(save_tiny(tmp_path, **VARIANTS[variant]))


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2}])
def test_the_config_spelling_of_transformers_4(tmp_path, scaling):
    edit_config(save_tiny(tmp_path), rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert_agrees(tmp_path)


def test_tied_weights_saved_under_the_name_of_the_head(tmp_path):
    path = save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    assert_agrees(tmp_path)


def test_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert "plain torch" in load_model(save_tiny(tmp_path), threads=1, device="cpu").backend
    assert_agrees(tmp_path)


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


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_prefix_reused_through_a_copied_page_gives_the_same_bits(tmp_path, dtype):
    model = load_model(save_tiny(tmp_path), dtype=dtype, threads=2, device="cpu")
    pool = model.new_pool(8)
    first, forked, fresh = np.array([[0, 1, 2], [0, 3, 4], [5, 6, 7]], np.int32)
    model.forward([Chunk(np.concatenate([TOKENS[:21], TOKENS[:9]]), 0, first, False)], pool)
    pool.copy_page(1, 3)
    chunks = [Chunk(TOKENS[21:], 21, forked, True), Chunk(TOKENS, 0, fresh, True)]
    warm, cold = model.forward(chunks, pool)
    assert torch.equal(warm, cold)
