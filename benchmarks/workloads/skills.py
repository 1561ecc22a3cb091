"""Time to first token under each setting of the skills, and on the peers with their caches on."""

import argparse
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.peers.lineup import start_llama, start_vllm
from benchmarks.side_by_side import Results, median_wait, one_by_one, print_table, start_fleet
from benchmarks.workloads.sets import AGENT, CONTROL, SETS, STORY, turns_of
from replay.client import Target
from replay.generated import generate
from replay.skills import SETTINGS
from replay.summary import summarize
from replay.table import milliseconds, percent
from workers.engine.models import read_config

REPLY_TOKENS = 2


def report(flags: argparse.Namespace, model: Path) -> None:
    with ExitStack() as stack:
        fleet, window = start_fleet(stack, model), read_config(model).max_model_len
        targets = {
            name: Target(fleet.url, fleet.new_key(name, **skills))
            for name, skills in SETTINGS.items()
        }
        targets |= start_llama(stack, flags, model, "F16", slots=4, window=window)
        targets |= start_vllm(stack, flags, model)
        targets = {name: replace(each, max_tokens=REPLY_TOKENS) for name, each in targets.items()}
        one_by_one(targets, turns_of(generate("chat", seed=0)[:1]))  # to warm them up
        runs = {
            each: one_by_one(targets, turns_of(each.read(flags.folder)[: each.timed * flags.scale]))
            for each in SETS
        }
    both = {name: runs[AGENT][name] + runs[STORY][name] for name in targets}
    named = {each.name: results for each, results in runs.items()} | {"Agent and story": both}
    others = [f"{name} ÷ radix" for name in targets if name != "radix"]
    print_table(["P50", "Requests", *targets, *others], [_waits(*row) for row in named.items()])
    print_table(["P99, and hit rate", *targets], [_tails(*row) for row in named.items()])
    print(_cost_of_caching(runs[CONTROL]), end="\n\n")


def _waits(workload: str, results: Results) -> list[object]:
    waits = {name: median_wait(each) for name, each in results.items()}
    ratios = [f"{wait / waits['radix']:.2f}" for name, wait in waits.items() if name != "radix"]
    served = sum(not each.error for each in results["radix"])
    return [workload, served, *(milliseconds(1000 * wait) for wait in waits.values()), *ratios]


def _tails(workload: str, results: Results) -> list[str]:
    runs = map(summarize, results.values())
    return [workload, *(f"{milliseconds(r.ttft_p99_ms)}, {percent(r.hit_rate)}" for r in runs)]


def _cost_of_caching(results: Results) -> str:
    """For each token that was computed, so that the few hits do not hide the cost."""
    costs = {
        name: [
            each.seconds / ((each.prompt_tokens or 0) - (each.cached_tokens or 0))
            for each in results[name]
        ]
        for name in ("off", "radix")
    }
    pairs = zip(costs["radix"], costs["off"], strict=True)
    low, median, high = statistics.quantiles(radix / off - 1 for radix, off in pairs)
    return f"With no reuse, caching adds {median:+.1%} (quartiles {low:+.1%} and {high:+.1%})."
