"""Time a model's step beside that of plain transformers, in turns.

python -m benchmarks.engine.against_transformers [--model ID_OR_FOLDER] [--rounds 5]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel

from benchmarks.engine.model_speed import CASES, Case, timer
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from workers.engine.models import load_model

COMPARED = ("cold", "warm", "decode", "decode8")
IDLE_SECONDS = 0.3  # each side's threads spin for a while after their work


def peer_timer(peer: PreTrainedModel, case: Case) -> Callable[[], float]:
    """Times transformers with a KV cache, and logits for the last token alone, as ACE runs."""
    end = case.cached + case.new * case.steps
    tokens = torch.randint(peer.config.vocab_size, (case.streams, end))

    def run() -> float:
        cache = DynamicCache()
        if case.cached:
            peer(tokens[:1, : case.cached], cache=cache, logits_to_keep=1)
            cache.batch_repeat_interleave(case.streams)
        began = time.perf_counter()
        for step in tokens[:, case.cached :].chunk(case.steps, dim=1):
            peer(step, cache=cache, logits_to_keep=1)
        return time.perf_counter() - began

    return torch.inference_mode()(run)


def once_idle(run: Callable[[], float]) -> float:
    time.sleep(IDLE_SECONDS)
    return run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--peer-dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    folder, threads = fetch_model(options.model), options.threads
    model = load_model(folder, dtype="auto", quantization="none", threads=threads, device="cpu")
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=options.peer_dtype)
    torch.set_num_threads(threads)
    print(f"{options.model}: {model.backend}\n")
    print(f"| | ACE 16-bit | transformers {options.peer_dtype} | Times as fast |\n|{' --- |' * 4}")
    for case in (CASES[name] for name in COMPARED):
        timers = timer(model, case), peer_timer(peer, case)
        _warm_up, *rounds = ([once_idle(run) for run in timers] for _ in range(options.rounds + 1))
        medians = [case.show(statistics.median(times)) for times in zip(*rounds, strict=True)]
        ratios = [theirs / ours for ours, theirs in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {case.name} | {' | '.join(medians)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
