"""Reading a model's folder: what it will need, and one clear sentence when it cannot load."""

import codecs

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.workers.engine.models.tiny import edit_config, save_tiny
from workers.engine.models import Chunk, ModelError, load_model, read_config


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path)


def assert_refused(folder, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        load_model(folder, threads=1, device="cpu")
    assert "\n" not in str(refusal.value)


def test_sizes_are_known_before_loading(model_folder):
    config = read_config(model_folder)
    on_disk = (model_folder / "model.safetensors").stat().st_size
    assert (config.max_model_len, config.vocab_size) == (8192, 49152)
    assert config.weight_bytes("bfloat16") == pytest.approx(on_disk, rel=0.01)
    assert config.weight_bytes("float32") == pytest.approx(2 * on_disk, rel=0.01)


def test_a_sliding_window_bounds_the_context(tmp_path):
    assert read_config(save_tiny(tmp_path, "mistral", sliding_window=64)).max_model_len == 64


def test_a_config_saved_on_windows(folder):
    path, expected = folder / "config.json", read_config(folder)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(f"{folder}/") == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel .* LlamaForCausalLM"),
        ({"architectures": None, "model_type": "bert"}, "bert is not supported"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn' .* llama3"),
        ({"partial_rotary_factor": 0.5}, "Partial RoPE"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"head_dim": 7}, "even head size"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"vocab_size": 200}, r"embed_tokens.* \[101, 48\] .* \[200, 48\]"),
    ],
)
def test_unusable_configs(folder, changes, cause):
    edit_config(folder, **changes)
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "not a usable model config"),
        ("config.json", b"[]", "not a usable model config"),
        ("model.safetensors", None, "no .safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "model.safetensors cannot be read"),
    ],
)
def test_missing_and_broken_files(folder, name, content, cause):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    assert_refused(folder, cause)


def test_a_missing_shard_or_a_broken_index(tmp_path):
    shard = min(save_tiny(tmp_path, shard_size="20KB").glob("*.safetensors"))
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} cannot be read")
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    assert_refused(tmp_path, "no valid weight_map")


def test_integer_weights(folder):
    path = folder / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}, path)
    assert_refused(folder, "int8")


@pytest.mark.parametrize(
    ("tokens", "start", "pages", "cause"),
    [
        ([101], 0, [0], "Token ids"),
        ([-1], 0, [0], "Token ids"),
        ([1], 0, [2], "Page numbers"),
        ([1], 0, [-1], "Page numbers"),
        ([1], 16, [0], "need 2 pages"),
        ([1], -1, [0], "start"),
        ([], 0, [0], "with tokens"),
    ],
)
def test_a_step_never_reaches_outside_its_memory(folder, tokens, start, pages, cause):
    model = load_model(folder, threads=1, device="cpu")
    chunk = Chunk(np.array(tokens, int), start, np.array(pages, np.int32), True)
    with pytest.raises(ValueError, match=cause):
        model.forward([chunk], model.new_pool(2))
