"""Small random models of each family, with a tokenizer and a chat template, made offline."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ace_kernels.reference import ReferenceBackend
from workers.engine.models import Model, read_config
from workers.engine.models.random_tensors import RandomTensors

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
FAMILIES = {
    "llama": {"model_type": "llama"},
    "mistral": {"model_type": "mistral", "sliding_window": 32},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "sliding_window": 32,
        "head_dim": 16,
        "query_pre_attn_scalar": 100,
    },
    "granite": {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 60,
        "mamba_n_heads": 6,
        "mamba_d_state": 16,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
MULTIPLIERS = {key: value for key, value in FAMILIES["granite"].items() if "_multiplier" in key}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
DEEPSEEK_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 24}
FAMILIES |= {
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "granite3": MULTIPLIERS | {"model_type": "granite"},
    "granite_moe": MULTIPLIERS | EXPERTS | {"model_type": "granitemoe"},
    "mixtral": EXPERTS | {"model_type": "mixtral"},
    "qwen3_moe": QWEN_EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_5": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": QWEN3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "deepseek_v4": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", *DEEPSEEK_RATES],
        "compress_rates": DEEPSEEK_RATES,
        "sliding_window": 9,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "qk_rope_head_dim": 4,
        "q_lora_rank": 12,
        "o_groups": 2,
        "o_lora_rank": 10,
        "index_n_heads": 24,  # With few, many groups would tie at a score of zero.
        "index_head_dim": 8,
        "index_topk": 5,
        "hc_mult": 3,
        "n_routed_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 70,
        "num_hash_layers": 1,
        "swiglu_limit": 1.0,
    },
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class _Recorded(RandomTensors):
    def __init__(self, biased):
        super().__init__()
        self.biased, self.tensors = biased, {}

    def __contains__(self, name):
        return super().__contains__(name) or name.endswith(self.biased)

    def matrix(self, name, *shape):
        return self.read(name, *shape).flatten(0, -2)

    def read(self, name, *shape):
        return self.tensors.setdefault(name, super().read(name, *shape))

    def integers(self, name, *shape):
        return self.tensors.setdefault(name, super().integers(name, *shape))


def save_chat_model(folder, family="llama", **settings):
    """A token is a byte. Greedy replies are printable ASCII, and never end by themselves."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _byte_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = {"chat_template": CHAT_TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))

    config = SIZES | FAMILIES[family] | {"tie_word_embeddings": False}
    config["vocab_size"] = tokenizer.get_vocab_size()
    config["eos_token_id"] = tokenizer.token_to_id("<|im_end|>")
    (folder / "config.json").write_text(json.dumps(config | settings))

    qkv = ("q_proj.bias", "k_proj.bias", "v_proj.bias")
    recorded = _Recorded(qkv if family == "qwen2" else ("conv1d.bias",))
    Model(read_config(folder), recorded, ReferenceBackend())
    head = recorded.tensors.get("lm_head.weight", recorded.tensors.get("head.weight"))
    if head is not None:
        texts = [tokenizer.decode([token]) for token in range(len(head))]
        head *= torch.tensor([" " <= text <= "~" for text in texts])[:, None]
    save_file(recorded.tensors, folder / "model.safetensors")
    return folder


def edit_config(folder, **changes):
    """None removes a key."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer
