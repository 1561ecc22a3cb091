"""Decode speed through the gateway with speculation on and off, one stream at a time.

Each request has a cache salt of its own, so no draft comes from an earlier reply.
"""

import argparse
import pydoc_data.topics
import statistics
from contextlib import ExitStack

from benchmarks.model_speed import fetch_model
from benchmarks.side_by_side import (
    SMALL_MODEL,
    decode_rate,
    one_by_one,
    print_table,
    start_fleet,
)
from replay.bench import cold
from replay.client import Target
from replay.workload import Conversation

REPLY_TOKENS = 96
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=16, help="pairs of replies of each kind")
    flags = parser.parse_args()
    rows = []
    with ExitStack() as stack:
        targets = {}
        for name, flag in (("off", "--no-speculation"), ("on", "--speculation")):
            fleet = start_fleet(stack, fetch_model(flags.model), flag)
            targets[name] = Target(fleet.url, fleet.key, max_tokens=REPLY_TOKENS)
        for kind, prompts in PROMPTS.items():
            runs = [
                speeds(targets, prompts[number // 2 % len(prompts)], reverse=number % 2 == 1)
                for number in range(flags.rounds)
            ]
            off, on = (statistics.median(run[name] for run in runs) for name in targets)
            low, ratio, high = statistics.quantiles([run["on"] / run["off"] for run in runs])
            rows.append([kind, f"{off:.0f}", f"{on:.0f}", f"{ratio:.2f} ({low:.2f} to {high:.2f})"])
    print_table(["Reply", "Off, tok/s", "On, tok/s", "On ÷ off: median (quartiles)"], rows)


if __name__ == "__main__":
    main()
