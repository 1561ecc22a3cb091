"""Writes SmolLM2 or Granite MoE as GGUF, so that llama.cpp runs the same weights as ACE does."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

# By model type: llama.cpp's architecture, and its name for the way that text is split into words.
FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
}


def write_gguf(folder: Path, path: Path, gguf_type: str = "F32") -> Path:
    """`gguf_type` is that of the matrices: F32, F16 or Q8_0."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    architecture, pretokenizer = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if architecture == gguf.MODEL_ARCH.GRANITE_MOE:
        _add_granite_settings(writer, config)
    writer.add_tokenizer_pre(pretokenizer)
    _add_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weights in _tensors(folder):
        if "q_proj" in name or "k_proj" in name:
            weights = _paired_for_rope(weights, heads if "q_proj" in name else kv_heads)
        kept_wide = weights.ndim == 1 or "router" in name
        kind = gguf.GGMLQuantizationType["F32" if kept_wide else gguf_type]
        theirs = names.get_name(name, try_suffixes=(".weight",))
        assert theirs, f"llama.cpp has no name for {name}"
        writer.add_tensor(theirs, gguf.quantize(weights, kind), raw_dtype=kind)
    return finish_file(writer, path)


def finish_file(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(folder: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """llama.cpp keeps the experts' gate and up matrices apart."""
    for name, tensor in load_file(folder / "model.safetensors").items():
        weights = tensor.float().numpy()
        if "input_linear" not in name:
            yield name, weights
            continue
        for part, half in zip(("gate", "up"), np.split(weights, 2, axis=1), strict=True):
            yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(half)


def _add_granite_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _paired_for_rope(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring rows together, and transformers the two halves of a head."""
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])
