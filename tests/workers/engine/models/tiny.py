"""Small random models, saved by transformers, and ways to run them."""

import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from workers.engine.models import PAGE_TOKENS, Chunk

SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
TOKENS = np.random.default_rng(0).integers(101, size=40)


def save_tiny(folder, model_type="llama", shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    for name, parameter in model.named_parameters():  # Biases start at zero, and norms at one.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_config(folder, **changes):
    """None removes a key."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def their_logits(folder, tokens=TOKENS, last=4):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor(tokens)[None], logits_to_keep=last).logits[0]


def our_logits(model, tokens=TOKENS, last=4):
    """Prefill in two chunks, then decode."""
    pages = np.arange(len(tokens) // PAGE_TOKENS + 1, dtype=np.int32)[::-1]
    pool = model.new_pool(len(pages))
    prompt = len(tokens) - last + 1
    chunks = [Chunk(tokens[:7], 0, pages, False), Chunk(tokens[7:prompt], 7, pages, True)]
    chunks += [Chunk(tokens[at : at + 1], at, pages, True) for at in range(prompt, len(tokens))]
    return torch.cat([model.forward([chunk], pool) for chunk in chunks])
