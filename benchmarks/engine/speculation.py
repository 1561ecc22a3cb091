"""Decode speed through the gateway with speculation on and off, one stream at a time.

Each request has a cache salt of its own, so no draft comes from an earlier reply. Two like
engines can differ in speed for as long as they run, so both are started several times.
"""

import argparse
import pydoc_data.topics
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from benchmarks.peers.side_by_side import (
    decode_rate,
    median_and_interval,
    one_by_one,
    print_table,
    start_fleet,
)
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from replay.bench import cold
from replay.client import Target
from replay.workload import Conversation

REPLY_TOKENS = 96
FLAGS = {"off": "--no-speculation", "on": "--speculation"}
_TOPICS = "truth", "assert", "global", "while"  # of the Python documentation
_PASSAGES = [" ".join(pydoc_data.topics.topics[name].split()[10:100]) for name in _TOPICS]
_CODE = """def merge(left, right):
    merged, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            merged.append(left[i])
            i += 1
        else:
            merged.append(right[j])
            j += 1
    return merged + left[i:] + right[j:]"""
PROMPTS = {
    "Quote a passage": [f"Repeat this text word for word.\n\n{text}" for text in _PASSAGES],
    "Edit code": [f"Rename the function to `join`, and show all of the code.\n\n{_CODE}"],
    "Write something new": [
        "Tell a story about a lighthouse keeper.",
        "Why is the sky blue?",
        "Describe a morning at a market.",
        "How do vaccines work?",
    ],
}


def speeds(targets: dict[str, Target], prompt: str, reverse: bool) -> dict[str, float]:
    turns = Conversation([{"role": "user", "content": prompt}]).turns()
    salted = {name: cold(targets[name]) for name in sorted(targets, reverse=reverse)}
    return {name: decode_rate(each) for name, each in one_by_one(salted, turns).items()}


def pairs(model: Path, names: list[str], rounds: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Each kind of reply with its two speeds, from two new fleets that start in this order."""
    with ExitStack() as stack:
        fleets = {name: start_fleet(stack, model, FLAGS[name]) for name in names}
        targets = {
            name: Target(fleet.url, fleet.key, max_tokens=REPLY_TOKENS)
            for name, fleet in fleets.items()
        }
        for (kind, prompts), number in product(PROMPTS.items(), range(rounds)):
            yield kind, speeds(targets, prompts[number // 2 % len(prompts)], number % 2 == 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--starts", type=int, default=4, help="of both fleets")
    parser.add_argument("--rounds", type=int, default=8, help="pairs of each kind in each start")
    flags = parser.parse_args()
    model, runs = fetch_model(flags.model), defaultdict(list)
    for start in range(flags.starts):
        for kind, pair in pairs(model, sorted(FLAGS, reverse=start % 2 == 1), flags.rounds):
            runs[kind].append(pair)
    rows = []
    for kind, measured in runs.items():
        rates = (f"{statistics.median(pair[name] for pair in measured):.0f}" for name in FLAGS)
        ratio, low, high = median_and_interval(pair["on"] / pair["off"] for pair in measured)
        rows.append([kind, len(measured), *rates, f"{ratio:.2f}", f"{low:.2f} to {high:.2f}"])
    print_table(["Reply", "Pairs", "Off, tok/s", "On, tok/s", "On ÷ off", "95% interval"], rows)


if __name__ == "__main__":
    main()
