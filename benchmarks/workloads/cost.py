"""What caching costs where nothing is reused: every request of the control, with it and without."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers.side_by_side import (
    median_and_interval,
    one_by_one,
    print_table,
    start_fleet,
    with_reply_length,
)
from benchmarks.workloads.datasets import CONTROL, turns_of
from replay.client import Result, Target
from replay.skills import SETTINGS

REPLY_TOKENS = 2


def report(flags: argparse.Namespace, model: Path) -> None:
    with ExitStack() as stack:
        fleet = start_fleet(stack, model)
        targets = {
            name: Target(fleet.url, fleet.new_key(name, **SETTINGS[name]))
            for name in ("radix", "off")
        }
        results = one_by_one(
            with_reply_length(targets, REPLY_TOKENS), turns_of(CONTROL.read(flags.folder))
        )
    pairs = list(zip(*results.values(), strict=True))
    rows = []
    for name, cost in (("request", lambda each: each.seconds), ("computed token", _per_token)):
        median, low, high = median_and_interval(cost(on) / cost(off) - 1 for on, off in pairs)
        rows.append([name, len(pairs), f"{median:+.1%}", f"{low:+.1%} to {high:+.1%}"])
    print_table(["Time for each", "Pairs", "Radix over off", "95% interval"], rows)


def _per_token(result: Result) -> float:
    """Seconds per computed token, so that the few cache hits do not hide the cost."""
    return result.seconds / ((result.prompt_tokens or 0) - (result.cached_tokens or 0))
