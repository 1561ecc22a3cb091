"""Reading a model's folder: what it will need, and one clear sentence when it cannot load."""

import codecs
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.workers.engine.models.peer import save_tiny
from tests.workers.engine.models.tiny import FAMILIES, edit_config, save_chat_model
from workers.engine.models import ModelError, checkpoint, families, load_model, read_config
from workers.engine.text.vocabulary import read_vocabulary


@pytest.fixture
def folder(tmp_path):
    return save_chat_model(tmp_path)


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


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_predicts_its_weights_and_slots(tmp_path, family):
    model = load_model(save_chat_model(tmp_path, family), threads=1, device="cpu")
    config, tensors = model.config, load_file(tmp_path / "model.safetensors")
    small = ("conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate")
    matrices = sum(
        tensor.nbytes
        for name, tensor in tensors.items()
        if tensor.dim() > 1 and name.split(".")[-2] not in small
    )
    predicted = config.weight_bytes("float32", device="cuda")
    assert predicted == (pytest.approx(matrices, 0.15) if family == "deepseek_v4" else matrices)
    assert config.weight_bytes("float32", device="cpu") >= predicted  # Packing pads them.
    pools = model.new_pools(dict.fromkeys(config.shapes, 32))
    assert {name: pool.slot_bytes for name, pool in pools.items()} == config.slot_bytes(
        "auto", "cpu"
    )


def test_every_family_has_a_tiny_model_to_hold_it_to_transformers():
    tiny = {settings["model_type"] for settings in FAMILIES.values()}
    assert {family.model_type for family in families.FAMILIES.values()} <= tiny


@pytest.mark.parametrize(
    ("family", "capability", "expected"),
    [("gemma3", (7, 5), "float32"), ("gemma3", (8, 0), "auto"), ("llama", (7, 5), "auto")],
)
def test_auto_never_gives_gemma_float16(tmp_path, monkeypatch, family, capability, expected):
    config = read_config(save_chat_model(tmp_path, family))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (config.safe_dtype("auto", "cuda:0"), config.safe_dtype("auto", "cpu")) == (
        expected,
        "auto",
    )


def test_a_window_as_long_as_the_context_is_full_attention(tmp_path):
    assert read_config(save_chat_model(tmp_path, "mistral")).window == 32
    assert read_config(save_chat_model(tmp_path, "mistral", sliding_window=8192)).window is None


def test_quantized_slots_have_a_format_of_their_own(folder):
    kinds = ("none", "int8", "mxfp4", "fp8")
    models = [load_model(folder, quantization=kind, threads=1, device="cpu") for kind in kinds]
    assert len({model.kv_format for model in models}) == 4
    assert not any("fallback" in model.backend for model in models)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "not to 6 of 5"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "cannot share 3 key heads"),
        ("qwen3_5", {"partial_rotary_factor": 0.2}, "an even part of a head of 16, not 3"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must hold"),
        ("granite", {"layer_types": ["mamba"]}, "layer_types must name 3"),
        ("granite", {"mamba_n_heads": 7}, "7 Mamba heads"),
        ("granite", {"time_step_limit": [0, 1]}, "time_step_limit"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_a_family_cannot_serve(tmp_path, family, changes, cause):
    edit_config(save_chat_model(tmp_path, family), **changes)
    assert_refused(tmp_path, cause)


def test_a_config_saved_on_windows(folder):
    path, expected = folder / "config.json", read_config(folder)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(f"{folder}/") == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.* LlamaForCausalLM.* vllm"),
        ({"architectures": None, "model_type": "bert"}, "'bert' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' .* yarn"),
        ({"rope_scaling": {"type": "llama3", "low_freq_factor": 4}}, "high_freq_factor must"),
        ({"partial_rotary_factor": 0.5}, "Partial RoPE"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "48"}, 'hidden_size must be a whole number, not "48"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be finite"),
        ({"num_hidden_layers": 10**9}, "at most 1024"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"head_dim": 7}, "even head size"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"vocab_size": 200}, r"embed_tokens.* \[259, 48\] .* \[200, 48\]"),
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
    for index in ("{}", '{"weight_map": {"lm_head.weight": "../other.safetensors"}}'):
        (tmp_path / "model.safetensors.index.json").write_text(index)
        assert_refused(tmp_path, "no valid weight_map")


def test_integer_weights(folder):
    path = folder / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}, path)
    assert_refused(folder, "int8")


def test_a_file_is_opened_again_by_the_bytes_read_and_not_for_each_tensor(folder, monkeypatch):
    names = [f"experts.{number}.weight" for number in range(100)]
    save_file({name: torch.ones(4, 4) for name in names}, folder / "model.safetensors")
    tensors, opened = checkpoint.Checkpoint(folder), Mock(wraps=checkpoint.safe_open)
    monkeypatch.setattr(checkpoint, "safe_open", opened)
    monkeypatch.setattr(checkpoint, "BYTES_PER_OPENING", 25 * 64)
    read = [tensors.read(name, 4, 4) for name in names]
    assert opened.call_count == 4
    assert torch.stack(read).eq(1).all()


def test_a_delta_net_with_another_gate_is_refused(tmp_path):
    folder = save_chat_model(tmp_path, "qwen3_5_moe")
    edit_config(folder, output_gate_type="swish")
    read_config(folder)
    edit_config(folder, output_gate_type="sigmoid")
    assert_refused(folder, "output_gate_type 'sigmoid'")


def test_a_reply_ends_at_the_token_that_a_multimodal_config_names(folder):
    before = read_vocabulary(folder).end_tokens
    edit_config(folder, eos_token_id=None, text_config={"eos_token_id": 7})
    assert read_vocabulary(folder).end_tokens == before | {7}
