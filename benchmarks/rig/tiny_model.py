"""A random Llama that reads bytes: real engines serve it at next to no cost, with no download."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH = 64
_END = "<|im_end|>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_model(folder: Path, words: int = 0) -> Path:
    """Saves the model. `words` adds output-only tokens, for logits nearer a real model's size."""
    folder.mkdir()
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"w{n}" for n in range(words))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": _TEMPLATE, "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    (folder / "config.json").write_text(json.dumps(config))

    layer, table = "model.layers.0", (tokenizer.get_vocab_size(), WIDTH)
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    squares = [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
    squares += [f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": table, "lm_head": table}
    shapes |= dict.fromkeys(squares, (WIDTH, WIDTH)) | dict.fromkeys(norms, (WIDTH,))
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": random.normal(name in norms, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder
