"""Small random models as transformers saves and runs them, and the same run on ours."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.workers.engine.models.tiny import FAMILIES, SIZES
from workers.engine.models import PAGE_TOKENS

TOKENS = np.random.default_rng(0).integers(101, size=90)


def save_tiny(folder, family="llama", shard_size="1GB", **settings):
    vocabulary = {"vocab_size": 101, "pad_token_id": None}  # A family's own may lie beyond it.
    config = AutoConfig.for_model(**SIZES | FAMILIES[family] | vocabulary | settings)
    return save_randomized(AutoModelForCausalLM.from_config(config), folder, shard_size)


def save_randomized(model, folder, shard_size="1GB"):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():  # Biases and gains start as constants.
        mean = parameter.mean().item() if "norm" in name else -2.0 * name.endswith("dt_bias")
        torch.nn.init.normal_(parameter, mean, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.random_(model.config.n_routed_experts)
        elif name.endswith("correction_bias"):
            buffer.normal_(std=0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def their_logits(folder, tokens=TOKENS, last=4):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.inference_mode():
        return model(torch.tensor(tokens)[None], logits_to_keep=last, use_cache=False).logits[0]


def our_logits(model, tokens=TOKENS, last=4):
    """Prefill in two chunks, of which the second gives two rows, then decode."""
    pages = np.arange(len(tokens) // PAGE_TOKENS + 1, dtype=np.int32)[::-1]
    pools = model.new_pools(
        dict.fromkeys(model.config.shapes, len(pages) * PAGE_TOKENS) | {"state": 1}
    )
    prompt = len(tokens) - last + 2
    chunks = [model.chunk(tokens[:7], 0, pages, 0), model.chunk(tokens[7:prompt], 7, pages, 2)]
    chunks += [model.chunk(tokens[at : at + 1], at, pages, 1) for at in range(prompt, len(tokens))]
    return torch.cat([model.forward([chunk], pools) for chunk in chunks])
