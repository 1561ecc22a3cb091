"""Time a model's step alone, as a share of what the cores can do at best.

python -m benchmarks.engine.model_speed [--model MODEL] [--quantization none int8] [--rounds 3]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from ace_kernels import FULL, PAGE_TOKENS, DType
from ace_kernels.quantization import Quantization
from benchmarks.engine.core_limits import Roofline, measure_limits
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from workers.engine.models import Model, ModelConfig, load_model

CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Case:
    name: str
    cached: int
    new: int  # Tokens in each sequence's step.
    steps: int = 1
    streams: int = 1
    shared: bool = False  # Whether the streams have their cached tokens in common.

    def show(self, seconds: float) -> str:
        if self.new > 1:
            return f"{seconds / self.steps * 1000:,.0f} ms"
        return f"{self.steps * self.streams / seconds:,.0f} tok/s"


CASES = {
    "cold": Case("Cold prefill, 2,000 tokens", cached=0, new=2000),
    "warm": Case("Warm prefill, 30 on 2,000", cached=2000, new=30, steps=3),
    "decode": Case("Decode x1 at 1,024", cached=1024, new=1, steps=16),
    "decode8": Case("Decode x8 at 1,024", cached=1024, new=1, steps=8, streams=8),
    "shared8": Case("The same, one prefix", cached=1024, new=1, steps=8, streams=8, shared=True),
}


def timer(model: Model, case: Case) -> Callable[[], float]:
    end = case.cached + case.new * case.steps
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=end, dtype=np.int32)
    pages = np.arange(case.streams * (end // PAGE_TOKENS + 1), dtype=np.int32)
    tables = pages.reshape(case.streams, -1)
    pools = model.new_pools(dict.fromkeys(model.config.shapes, len(pages) * PAGE_TOKENS))
    # Speed does not depend on what the cached pages hold, so all are copies of one.
    model.forward([model.chunk(tokens[:PAGE_TOKENS], 0, pages, logits=0)], pools)
    storage = pools[FULL].storage
    storage[1:] = storage[0].clone()
    if case.shared:
        tables[:, : case.cached // PAGE_TOKENS] = tables[0, : case.cached // PAGE_TOKENS]

    def run() -> float:
        began = time.perf_counter()
        size = min(case.new, CHUNK_TOKENS)
        for start in range(case.cached, end, size):
            logits = int(size == case.new or start + size >= end)
            new = tokens[start : start + size]
            model.forward([model.chunk(new, start, table, logits) for table in tables], pools)
        return time.perf_counter() - began

    return run


def roofline_seconds(
    config: ModelConfig, case: Case, limits: Roofline, dtype: DType, quantization: Quantization
) -> float:
    """A case's least time. Rows without logits need only keys and values of the last layer."""
    shape = config.attention()
    context = case.cached + case.new * case.steps / 2
    queries = shape.heads * shape.head_dim
    kv = 2 * shape.kv_heads * shape.head_dim * config.hidden_size
    inner, read = config.intermediate_size, config
    if experts := config.experts:  # A step reads only the experts that its rows choose, by chance.
        inner = experts.chosen * experts.size + experts.shared_size
        unchosen = (1 - experts.chosen / experts.count) ** (case.streams * case.new)
        read = replace(
            config, experts=replace(experts, count=round(experts.count * (1 - unchosen)))
        )
    rest = config.hidden_size * (2 * queries + 3 * inner) + 2 * queries * context
    sampled = rest + config.vocab_size * config.hidden_size
    products = case.new * (shape.layers * kv + (shape.layers - 1) * rest) + sampled
    kv_bytes = context * config.slot_bytes(dtype, "cpu")[FULL] * (case.shared or case.streams)
    weight_bytes = read.weight_bytes(dtype, quantization, "cpu")
    return case.steps * limits.roofline_seconds(case.streams * products, weight_bytes + kv_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", choices=get_args(DType), default="auto")
    formats = get_args(Quantization)
    parser.add_argument("--quantization", nargs="+", choices=formats, default=formats)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()

    folder, dtype, threads = fetch_model(options.model), options.dtype, options.threads
    models = {
        name: load_model(folder, dtype=dtype, quantization=name, threads=threads, device="cpu")
        for name in options.quantization
    }
    if any(len(model.config.shapes) > 1 for model in models.values()):
        parser.error("the limit is worked out only for models with full attention in every layer")
    limits = measure_limits(threads)
    print(f"{options.model}: {next(iter(models.values())).backend}")
    print(f"{limits.products_per_s / 1e9:.0f} G products/s, {limits.bytes_per_s / 1e9:.1f} GB/s\n")
    print(
        f"| Median (share of the limit) | {' | '.join(models)} |\n|{' --- |' * (len(models) + 1)}"
    )
    for case in (CASES[name] for name in options.only):
        timers = [timer(model, case) for model in models.values()]
        rounds = [[run() for run in timers] for _ in range(options.rounds)]
        cells = []
        for (name, model), times in zip(models.items(), zip(*rounds, strict=True), strict=True):
            seconds = statistics.median(times)
            share = roofline_seconds(model.config, case, limits, dtype, name) / seconds
            cells.append(f"{case.show(seconds)} ({share:.0%})")
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
