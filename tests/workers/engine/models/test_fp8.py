"""FP8 checkpoints load at their own size, other forms are refused, and KV may be FP8."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ace_kernels.cpu.weights import Packer
from bus.catalog import EngineOptions
from tests.workers.engine.models.peer import our_logits, save_tiny, their_logits
from tests.workers.engine.models.tiny import edit_config
from workers.engine.models import ModelError, load_model, read_config
from workers.engine.startup.sizing import Footprint, pool_tokens

# Wider than a block of 128, and no multiple of one.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 1}


def by_block(*size):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(size)}


def compressed(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "sparsity_config": {}}


WHOLE = 10_000
# The config, the rows and inputs that share a scale, and the scales' name and dtype.
FORMS = {
    "Qwen": (by_block(128, 128), (128, 128), "_scale_inv", torch.bfloat16),
    "DeepSeek": (by_block(128, 128), (128, 128), "_scale_inv", torch.float8_e8m0fnu),
    "tiny blocks": (by_block(16, 16), (16, 16), "_scale_inv", torch.float32),
    "channel": (compressed("channel"), (1, WHOLE), "_scale", torch.bfloat16),
    "tensor": (compressed("tensor"), (WHOLE, WHOLE), "_scale", torch.float32),
    "block": (compressed("block", block_structure=[64, 32]), (64, 32), "_scale", torch.float32),
}


def publish(folder, form, family="qwen3", left=(), **settings):
    """Saves an FP8 checkpoint in `folder / "fp8"`, and what it stands for in `folder / "plain"`."""
    config, (height, span), suffix, dtype = FORMS[form]
    plain = save_tiny(folder / "plain", family, **settings)
    published = shutil.copytree(plain, folder / "fp8")
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in tensors.items():
        if ".layers." not in name or weight.dim() != 2 or name.endswith(left):
            stored[name] = weight
            continue
        rows, inputs = weight.shape
        scales = ((1 + 3 * torch.rand(-(-rows // height), -(-inputs // span))) / 448).to(dtype)
        each = scales.float()[torch.arange(rows) // height][:, torch.arange(inputs) // span]
        values = (weight / 2 / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored |= {name: values, name + suffix: scales.squeeze() if form == "tensor" else scales}
        tensors[name] = values.float() * each
    save_file(tensors, plain / "model.safetensors")
    save_file(stored, published / "model.safetensors")
    edit_config(published, quantization_config=config)
    return published, plain


def assert_agrees(published, plain):
    expected = their_logits(plain)
    for dtype, tolerance in (("float32", 1e-4), ("auto", 2e-2)):
        model = load_model(published, dtype=dtype, threads=1, device="cpu")
        assert "fallback" not in model.backend
        assert model.backend.endswith("fp8 weights")
        torch.testing.assert_close(our_logits(model), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_logits_agree_with_transformers_on_the_dequantized_weights(tmp_path, form):
    assert_agrees(*publish(tmp_path, form, **SIZES))


def test_a_multiplier_and_biases_meet_the_scales(tmp_path):
    assert_agrees(*publish(tmp_path, "channel", "granite", attention_bias=True))


def test_a_matrix_that_was_left_in_16_bits_is_not_rounded(tmp_path):
    assert_agrees(*publish(tmp_path, "Qwen", left=("k_proj.weight", "down_proj.weight")))


@pytest.mark.parametrize("form", ["Qwen", "channel"])
def test_it_is_kept_at_its_own_size_which_is_known_before_loading(tmp_path, monkeypatch, form):
    published, _ = publish(tmp_path, form, hidden_size=640, intermediate_size=1024, head_dim=128)
    sizes, pack = [], Packer.pack

    def measured(self, weight, *arguments, **named):
        packed = pack(self, weight, *arguments, **named)
        sizes.append(packed.memory.nbytes * (640 in weight.shape))  # Not the self-check's.
        return packed

    monkeypatch.setattr(Packer, "pack", measured)
    config = load_model(published, threads=1, device="cpu").config
    assert sum(sizes) < 1.08 * (published / "model.safetensors").stat().st_size
    assert sum(sizes) == pytest.approx(config.weight_bytes("auto", device="cpu"), rel=0.03)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        (by_block(128, 128) | {"fmt": "e5m2"}, "e5m2"),
        (by_block(128, 128) | {"expert_dtype": "fp4"}, "expert_dtype fp4"),
        (by_block(128, 0), "weight_block_size must be two whole numbers"),
        (compressed("group", type="int", num_bits=4), "int4 by group"),
        (compressed("channel", type="int"), "int8 by channel"),
        (compressed("tensor_group", num_bits=4), "float4 by tensor_group"),
        (compressed("channel", symmetric=False), "zero points"),
        (compressed("channel") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("fp8", "quantization_config must be an object"),
    ],
)
def test_another_form_is_refused_by_name_before_any_weight_is_read(tmp_path, config, named):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(ModelError, match=named):
        read_config(tmp_path)


def test_it_is_not_rounded_twice_nor_read_with_the_wrong_scales(tmp_path):
    published, _ = publish(tmp_path, "Qwen", **SIZES)
    with pytest.raises(ModelError, match="already FP8, and int8"):
        load_model(published, quantization="int8", threads=1, device="cpu")
    for config, cause in ((by_block(64, 64), "scales of .* have shape"), (None, "has no quantiz")):
        edit_config(published, quantization_config=config)
        with pytest.raises(ModelError, match=cause):
            load_model(published, threads=1, device="cpu")


def test_a_damaged_matrix_is_named(tmp_path):
    published, _ = publish(tmp_path, "Qwen", **SIZES)
    file, name = published / "model.safetensors", "model.layers.0.mlp.down_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    scales = tensors.pop(f"{name}_scale_inv")
    for change, cause in (
        ({}, "it has no scales"),
        ({f"{name}_scale_inv": scales * torch.nan}, "not a finite number"),
        ({f"{name}_scale_inv": scales, name: tensors[name].bfloat16()}, "has scales, but"),
    ):
        save_file(tensors | change, file)
        with pytest.raises(ModelError, match=f"{name} .*{cause}"):
            load_model(published, threads=1, device="cpu")


def test_fp8_kv_doubles_the_pool_and_has_an_identity_of_its_own(tmp_path):
    folder = save_tiny(tmp_path)
    plain, fp8 = (
        load_model(folder, dtype="bfloat16", kv_dtype=kind, threads=1, device="cpu")
        for kind in ("auto", "fp8")
    )
    assert "fp8 KV" in fp8.kv_format != plain.kv_format
    assert "the native CPU kernels have no fp8 KV" in fp8.backend
    slots = {kind: fp8.config.slot_bytes("auto", "cuda", kind) for kind in ("auto", "fp8")}
    assert fp8.new_pools({"full": 32})["full"].slot_bytes == slots["fp8"]["full"]
    tokens = {
        kind: pool_tokens(Footprint(0, each), EngineOptions(), 1 << 30, 1, on_cpu=False)
        for kind, each in slots.items()
    }
    assert tokens["fp8"] == pytest.approx(2 * tokens["auto"], abs=16)
