"""Send the same requests to several servers in turn, so that machine noise affects all alike."""

import asyncio
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.peers.flags import scratch
from benchmarks.rig.running_fleet import RunningFleet
from replay.client import Client, Result, Target
from replay.workload import Turn

IDLE_PERCENT = 15
IDLE_CHECKS = 100

Targets = Mapping[str, Target]
Results = dict[str, list[Result]]


def start_fleet(stack: ExitStack, model: Path, *flags: str) -> RunningFleet:
    return stack.enter_context(RunningFleet(scratch(stack), f"--model={model}", *flags))


def with_reply_length(targets: Targets, tokens: int) -> Targets:
    """The same servers, asked for replies of exactly this length."""
    return {
        name: replace(target, max_tokens=tokens, extra={**target.extra, "ignore_eos": True})
        for name, target in targets.items()
    }


def in_turn(targets: Targets, batches: Iterable[Sequence[Turn]]) -> Results:
    """A batch's requests go at once. The servers take turns at going first."""
    names = list(targets)
    results: Results = {name: [] for name in names}
    for number, batch in enumerate(batches):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            _wait_for_idle_cpu()
            results[name] += asyncio.run(_at_once(targets[name], batch))
    return results


def one_by_one(targets: Targets, turns: Iterable[Turn]) -> Results:
    return in_turn(targets, ([turn] for turn in turns))


def _wait_for_idle_cpu() -> None:
    """A server's threads spin on after its reply, on the cores that the next one needs."""
    for _ in range(IDLE_CHECKS):
        if psutil.cpu_percent(0.1) < IDLE_PERCENT:
            return


async def _at_once(target: Target, turns: Sequence[Turn]) -> list[Result]:
    async with Client(target) as client:
        results = await asyncio.gather(*map(client.send, turns))
    if failed := [each.error for each in results if each.error and not each.too_long]:
        raise RuntimeError(f"{target.url}: {failed[0]}")
    return results


def median_ttft(results: Iterable[Result]) -> float:
    """Seconds to the first token."""
    return statistics.median(each.first_token for each in results if each.first_token)


def decode_rate(results: Sequence[Result]) -> float:
    """Tokens a second of streams that ran at once, from the earliest first token on."""
    began = min(each.began + (each.first_token or 0) for each in results)
    ended = max(each.began + each.seconds for each in results)
    assert any(each.first_token and each.first_token < 0.9 * each.seconds for each in results), (
        "No text came before the replies' ends, so their first tokens were not timed."
    )
    return sum((each.completion_tokens or 0) - 1 for each in results) / (ended - began)


def median_and_interval(values: Iterable[float]) -> tuple[float, float, float]:
    """The median, and the ends of its 95% confidence interval by the sign test."""
    ranked = sorted(values)
    count, tail, beyond = len(ranked), 1, 0
    while (tail := tail + math.comb(count, beyond + 1)) <= 0.025 * 2**count:
        beyond += 1
    return statistics.median(ranked), ranked[beyond], ranked[-1 - beyond]


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
