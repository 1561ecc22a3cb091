"""Tokens reused on each whole set, against its ceiling in tokens.

Which tokens are reused does not depend on the weights, so the model is cut to its first layer.
Replies are one token long, and so add nothing to the cache.
"""

import argparse
import asyncio
import bisect
from collections.abc import Iterable
from contextlib import ExitStack
from os.path import commonprefix
from pathlib import Path

from benchmarks.peers.side_by_side import print_table, start_fleet
from benchmarks.workloads.datasets import DATASETS, variant
from replay.bench import Bench
from replay.client import Result, Target
from replay.skills import SETTINGS
from replay.summary import summarize
from replay.table import percent
from workers.engine.api.prompts import PromptBuilder
from workers.engine.models import read_config
from workers.engine.text.vocabulary import read_vocabulary

KV_TOKENS = 262_144  # holds any one set


def report(flags: argparse.Namespace, model: Path) -> None:
    config, rows = read_config(model), []
    builder = PromptBuilder(read_vocabulary(model), config.vocab_size, config.max_model_len)
    with ExitStack() as stack:
        shallow = variant(stack, model, num_hidden_layers=1)
        fleet = start_fleet(stack, shallow, f"--kv-tokens={KV_TOKENS}")
        for each in DATASETS:
            bench = Bench(each.read(flags.folder))
            for name in ("static", "radix"):
                fleet.admin("cache/flush", {})
                key = fleet.new_key(name, **SETTINGS[name])
                asyncio.run(bench.run(Target(fleet.url, key, max_tokens=1), name))
            served = [result for result in bench.results["radix"] if not result.error]
            prompts = [builder.chat(r.turn.messages, {}, None).tokens.tolist() for r in served]
            static, radix = map(summarize, bench.results.values())
            assert sum(map(len, prompts)) == radix.prompt_tokens, "The engine read other tokens."
            (tree,) = fleet.admin("cache/tree")["endpoints"]
            ceiling = reusable(prompts) / radix.prompt_tokens
            saved = 1 - tree["used_tokens"] / _tokens_without_sharing(served)
            counts = radix.requests, radix.too_long, radix.failed, f"{radix.prompt_tokens:,}"
            shares = static.hit_rate, radix.hit_rate, ceiling, saved
            rows.append([each.name, *counts, *map(percent, shares)])
    head = ["Served", "Too long", "Failed", "Prompt tokens", "Static", "Radix", "Ceiling"]
    print_table(["", *head, "KV saved"], rows)


def reusable(prompts: Iterable[list[int]]) -> int:
    """The sum of each prompt's longest head in common with an earlier one. It uses no tree."""
    earlier: list[list[int]] = []
    total = 0
    for prompt in prompts:
        at = bisect.bisect(earlier, prompt)
        neighbours = earlier[max(0, at - 1) : at + 1]
        total += max((len(commonprefix([prompt, each])) for each in neighbours), default=0)  # noqa: RUF071
        earlier.insert(at, prompt)
    return total


def _tokens_without_sharing(results: Iterable[Result]) -> int:
    """The KV that it would take to keep each conversation's last prompt, with no sharing."""
    last = {id(each.turn.conversation): each.prompt_tokens or 0 for each in results}
    return sum(last.values())
