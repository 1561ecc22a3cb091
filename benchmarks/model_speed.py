"""Time a model's step against plain transformers, in alternating runs, and measure its KL.

python -m benchmarks.model_speed [--model ID_OR_FOLDER] [--dtype auto] [--rounds 3]
"""

import argparse
import copy
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from kernels.batch import Indices
from workers.engine.models import PAGE_TOKENS, Chunk, DType, Model, load_model

CHUNK_TOKENS = 512
KL_TOKENS = 512
KL_FROM = 1536  # Errors in the KV cache count only once there is a long context to attend to.


@dataclass(frozen=True)
class Case:
    name: str
    cached: int
    new: int  # Tokens in each sequence's step.
    steps: int = 1
    streams: int = 1

    def show(self, seconds: float) -> str:
        if self.new > 1:
            return f"{seconds * 1000:,.0f} ms"
        return f"{self.steps * self.streams / seconds:,.1f} tok/s"


CASES = {
    "cold": Case("Cold prefill, 2,030 tokens", cached=0, new=2030),
    "warm": Case("Warm prefill, 2,000 cached + 30", cached=2000, new=30),
    "decode": Case("Decode x1 at 1,024", cached=1024, new=1, steps=16),
    "decode8": Case("Decode x8 at 1,024", cached=1024, new=1, steps=8, streams=8),
}

Timer = Callable[[], float]


def our_timer(model: Model, tokens: Indices, case: Case) -> Timer:
    end = case.cached + case.new * case.steps
    pages = np.arange(case.streams * (end // PAGE_TOKENS + 1), dtype=np.int32)
    tables = np.split(pages, case.streams)
    pool = model.new_pool(len(pages))
    if case.cached:
        model.forward([Chunk(tokens[: case.cached], 0, tables[0], False)], pool)
    for table in tables[1:]:  # Each stream reads KV of its own, as in transformers.
        for source, target in zip(tables[0], table, strict=True):
            pool.copy_page(source, target)

    def run() -> float:
        began = time.perf_counter()
        size = min(case.new, CHUNK_TOKENS)
        for start in range(case.cached, end, size):
            stop = min(start + size, end)
            sampled = case.new == 1 or stop == end
            model.forward([Chunk(tokens[start:stop], start, t, sampled) for t in tables], pool)
        return time.perf_counter() - began

    return run


def their_timer(model: Any, tokens: Indices, case: Case) -> Timer:
    """transformers at its best here: float32, SDPA, a KV cache, and logits for one row only."""
    ids = torch.from_numpy(tokens).long().expand(case.streams, -1)
    prefix = DynamicCache(config=model.config)
    if case.cached:
        model(ids[:1, : case.cached], cache=prefix, logits_to_keep=1)
        prefix.batch_repeat_interleave(case.streams)

    def run() -> float:
        cache = copy.deepcopy(prefix)
        began = time.perf_counter()
        for start in range(case.cached, case.cached + case.new * case.steps, case.new):
            step = ids[:, start : start + case.new]
            model(step, cache=cache, logits_to_keep=1)
        return time.perf_counter() - began

    return run


def compare(case: Case, ours: Timer, theirs: Timer, rounds: int) -> str:
    pairs = []
    for _ in range(rounds):
        time.sleep(0.05)  # Until the other's threads have stopped spinning.
        our_seconds = ours()
        pairs.append((our_seconds, theirs()))
    ratios = [their / our for our, their in pairs]
    shown = (case.show(statistics.median(side)) for side in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {case.name} | {' | '.join(shown)} | {spread} |"


def divergence(ours: Model, theirs: Any, tokens: Indices) -> str:
    end = KL_FROM + KL_TOKENS
    pages = np.arange(end // PAGE_TOKENS, dtype=np.int32)
    chunks = [Chunk(tokens[:KL_FROM], 0, pages, False)]
    chunks += [Chunk(tokens[at : at + 1], at, pages, True) for at in range(KL_FROM, end)]
    actual = ours.forward(chunks, ours.new_pool(len(pages)))
    ids = torch.from_numpy(tokens[None, :end]).long()
    expected: Tensor = theirs(ids, logits_to_keep=KL_TOKENS).logits[0]
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (
        f"KL from transformers' float32: {(p.exp() * (p - q)).sum(-1).mean():.1e}; "
        f"same top token: {(p.argmax(-1) == q.argmax(-1)).double().mean():.1%}; "
        f"largest logit difference: {(actual - expected).abs().max():.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=get_args(DType), default="auto")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "kl"], default=[*CASES, "kl"])
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    prose = pydoc_data.topics.topics["execmodel"] + pydoc_data.topics.topics["types"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = np.array(tokenizer.encode(prose).ids, np.int32)
    ours = load_model(folder, dtype=options.dtype, threads=options.threads, device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.set_num_threads(options.threads)

    print(f"{options.model}: {ours.backend}\n")
    print(
        "| | ACE Fleet | transformers | Times as fast: median (range) |\n| --- | --- | --- | --- |"
    )
    with torch.inference_mode():
        for case in (CASES[name] for name in options.only if name != "kl"):
            timers = our_timer(ours, tokens, case), their_timer(theirs, tokens, case)
            print(compare(case, *timers, options.rounds), flush=True)
        if "kl" in options.only:
            print(f"\n{divergence(ours, theirs, tokens)}")


if __name__ == "__main__":
    main()
