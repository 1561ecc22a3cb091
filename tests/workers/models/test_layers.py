"""A model's cache and weights, from the configs that transformers writes."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from bus.cache_bytes import CacheSize
from bus.catalog import ProgramOptions
from bus.model_facts import ModelFacts
from tests.workers.models.folders import LLAMA_8B
from workers.models.config import Config
from workers.models.layers import attention_layers, parameters, state_layers


def default_config(model_type):
    return json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))


def layers_of(values):
    config = Config(values).of_language_model()
    state = state_layers(config)
    attention = {
        (each.count, each.kv_heads, each.head_values, each.sliding_window)
        for each in attention_layers(config)
    }
    return attention, state and (state.count, state.conv_values, state.recurrent_values)


@pytest.mark.parametrize(
    ("model_type", "attention", "state"),
    [
        ("mixtral", {(32, 8, 256, 0)}, None),
        ("mistral", {(32, 8, 256, 4096)}, None),
        ("deepseek_v3", {(61, 1, 512 + 64, 0)}, None),
        ("gpt_oss", {(18, 8, 128, 0), (18, 8, 128, 128)}, None),
        ("gemma3", {(4, 4, 512, 0), (22, 4, 512, 4096)}, None),
        ("gemma4", {(5, 4, 1024, 0), (25, 4, 512, 512)}, None),
        ("llama4", {(12, 8, 256, 0), (36, 8, 256, 8192)}, None),
        ("qwen3_5_moe", {(10, 2, 512, 0)}, (30, 3 * 8192, 32 * 128 * 128)),
        ("jamba", {(4, 8, 256, 0)}, (28, 3 * 8192, 8192 * 16)),
        ("nemotron_h", {(1, 8, 256, 0)}, (1, 3 * (8192 + 2048), 8192 * 128)),
    ],
)
def test_each_kind_of_layer_caches_what_its_architecture_says(model_type, attention, state):
    assert layers_of(default_config(model_type)) == (attention, state)


@pytest.mark.parametrize(
    ("model_type", "older"),
    [
        ("gemma3_text", {}),
        ("llama4_text", {}),
        ("qwen3_next", {"full_attention_interval": 4}),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "ME*-"}),
    ],
)
def test_a_config_from_before_layer_types_reads_the_same(model_type, older):
    config = default_config(model_type)
    assert layers_of(config | {"layer_types": None} | older) == layers_of(config)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_the_estimate_of_the_weights_is_near_their_count(model_type):
    config = AutoConfig.for_model(model_type, num_hidden_layers=8)
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameters(Config(config.to_dict())) == pytest.approx(count, rel=0.03)


def test_gpus_share_out_kv_heads_but_copy_a_latent_cache():
    def token_bytes(values, **options):
        facts = ModelFacts(attention=attention_layers(Config(values)))
        return CacheSize("vllm", facts, ProgramOptions(**options), False).token_bytes

    whole = 32 * 8 * 256 * 2
    assert [token_bytes(LLAMA_8B, gpus=n) for n in (1, 8, 16)] == [whole, whole / 8, whole / 8]
    assert token_bytes(LLAMA_8B, gpus=16, pipeline_parallel=2, kv_dtype="fp8") == whole / 32
    assert token_bytes(default_config("deepseek_v3"), gpus=8) == 61 * 576 * 2


_NAMES = [*LLAMA_8B, "layer_types", "text_config", "kv_lora_rank", "sliding_window", "head_dim"]
_NAMES += ["compress_ratios", "per_layer_config", "full_attn_idxs", "num_kv_shared_layers"]
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["mamba", "M*"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_NAMES), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.dictionaries(st.sampled_from(_NAMES), _VALUES, max_size=5))
def test_a_config_with_any_values_gives_sizes_that_are_not_negative(changes):
    attention, _ = layers_of(LLAMA_8B | changes)
    assert all(min(each[:3]) > 0 for each in attention)
    assert parameters(Config(LLAMA_8B | changes)) >= 0
