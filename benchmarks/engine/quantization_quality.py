"""Measure what each format of weights and KV costs in quality: perplexity, and KL from float32.

python -m benchmarks.engine.quantization_quality [--model ID_OR_FOLDER] [--text FILE] [--windows 4]

The float32 logits are transformers'. The default text is the language reference that comes with
Python, so the figures shift a little with Python's version.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM

from ace_kernels import PAGE_TOKENS
from ace_kernels.quantization import KVDType, Quantization
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from workers.engine.models import Model, load_model

WINDOW_TOKENS = 1024
SCORED = WINDOW_TOKENS // 2  # Only a window's second half, where each token has some context.
ROWS_AT_ONCE = 8  # So that float64 logits stay in the CPU's cache.
FORMATS: dict[str, tuple[Quantization, KVDType]] = {
    "16-bit": ("none", "auto"),
    "int8": ("int8", "auto"),
    "fp8": ("fp8", "auto"),
    "mxfp4": ("mxfp4", "auto"),
    "fp8 KV": ("none", "fp8"),
}


def our_logits(model: Model, window: Tensor) -> Tensor:
    pages = np.arange(WINDOW_TOKENS // PAGE_TOKENS, dtype=np.int32)
    pools = model.new_pools(dict.fromkeys(model.config.shapes, WINDOW_TOKENS))
    return model.forward([model.chunk(window[:-1].int().numpy(), 0, pages, SCORED)], pools)


def score(logits: Tensor, expected: Tensor, targets: Tensor) -> Tensor:
    """The means of the loss, the KL, and whether the likeliest token is the same."""
    p, q = expected.double().log_softmax(-1), logits.double().log_softmax(-1)
    loss = -q.gather(1, targets[:, None]).mean()
    same = (p.argmax(-1) == q.argmax(-1)).double().mean()
    return torch.stack([loss, (p.exp() * (p - q)).sum(-1).mean(), same])


def spread_windows(tokens: list[int], count: int) -> list[Tensor]:
    """Windows spread evenly through the text. Each has one extra token, its last target."""
    if not 0 < count <= (len(tokens) - 1) // WINDOW_TOKENS:
        raise SystemExit(f"{len(tokens):,} tokens do not make {count} windows of {WINDOW_TOKENS}.")
    starts = [(len(tokens) - 1) // count * index for index in range(count)]
    return [torch.tensor(tokens[start : start + WINDOW_TOKENS + 1]) for start in starts]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()

    folder = fetch_model(options.model)
    text = options.text.read_text() if options.text else "".join(pydoc_data.topics.topics.values())
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    windows = spread_windows(tokens, options.windows)
    torch.set_num_threads(options.threads)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = [reference(each[None, :-1], logits_to_keep=SCORED).logits[0] for each in windows]
    del reference

    def report(name: str, logits: list[Tensor]) -> None:
        scores = [
            score(*rows)
            for whole in zip(logits, expected, [each[-SCORED:] for each in windows], strict=True)
            for rows in zip(*(each.split(ROWS_AT_ONCE) for each in whole), strict=True)
        ]
        loss, kl, same = torch.stack(scores).mean(0)
        print(f"| {name} | {loss.exp():.3f} | {kl:.2g} | {same:.1%} |", flush=True)

    print(f"| {options.model} | Perplexity | KL | Same top token |\n| --- | --- | --- | --- |")
    report("float32", expected)
    for name, (weights, kv_dtype) in FORMATS.items():
        model = load_model(
            folder, quantization=weights, kv_dtype=kv_dtype, threads=options.threads, device="cpu"
        )
        report(name, [our_logits(model, window) for window in windows])


if __name__ == "__main__":
    main()
