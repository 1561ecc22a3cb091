"""Time to first token under each setting of the skills, and on the peers with their caches on."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers.flags import start_llama, start_vllm
from benchmarks.peers.side_by_side import (
    Results,
    median_ttft,
    one_by_one,
    print_table,
    start_fleet,
    with_reply_length,
)
from benchmarks.workloads.datasets import AGENT, DATASETS, STORY, turns_of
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
        peers = start_llama(stack, flags, model, "F16", slots=1, window=window)
        peers |= start_vllm(stack, flags, model)
        everyone = with_reply_length(targets | peers, REPLY_TOKENS)
        one_by_one(everyone, turns_of(generate("chat", seed=0)[:1]))  # to warm them up
        runs = {
            each: one_by_one(
                everyone, turns_of(each.read(flags.folder))[: each.timed * flags.scale]
            )
            for each in DATASETS
        }
    both = {name: runs[AGENT][name] + runs[STORY][name] for name in everyone}
    named = {each.name: results for each, results in runs.items()} | {"Agent and story": both}
    rows = [_row(title, name, results) for title, results in named.items() for name in results]
    print_table(["", "Requests", "Server", "P50", "P99", "Hit rate", "P50 ÷ radix"], rows)


def _row(workload: str, name: str, results: Results) -> list[object]:
    run, ratio = (
        summarize(results[name]),
        median_ttft(results[name]) / median_ttft(results["radix"]),
    )
    waits = map(milliseconds, (run.ttft_p50_ms, run.ttft_p99_ms))
    return [workload, run.requests, name, *waits, percent(run.hit_rate), f"{ratio:.2f}"]
