"""Two engines behind the gateway's routing, against the same two taken in turn.

The gateway has no round robin. A grant that names an endpoint sends a request there.
"""

import argparse
import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from benchmarks.peers.lineup import scratch
from benchmarks.running_fleet import RunningFleet
from benchmarks.side_by_side import print_table
from benchmarks.workloads.sets import AGENT
from bus.catalog import DevKey
from bus.grant import Grants
from bus.secret import Secret
from replay.client import Client, Result, Target
from replay.summary import summarize
from replay.table import milliseconds, percent
from replay.workload import Conversation

USERS = 4
CONVERSATIONS = 6


def report(flags: argparse.Namespace, model: Path) -> None:
    conversations = AGENT.read(flags.folder)[: CONVERSATIONS * flags.scale]
    secret, rows = secrets.token_hex(32), []
    grants = Grants(Secret(secret))
    with ExitStack() as stack:
        options, variables = (f"--model={model}", "--engines=2"), {"ACE_SECRET_KEY": secret}
        fleet = stack.enter_context(RunningFleet(scratch(stack), *options, environment=variables))
        urls = cycle(each["url"] for each in fleet.admin("endpoints")["results"])
        key = DevKey(id=0, name="round robin", digest="", tenant="round robin")
        routings: dict[str, Callable[[], str]] = {
            "Locality": lambda: fleet.key,
            "Round robin": lambda: grants.issue(key, time.time(), next(urls)),
        }
        for name, credential in routings.items():
            fleet.admin("cache/flush", {})
            run = summarize(asyncio.run(_replay(conversations, fleet.url, credential)))
            waits = map(milliseconds, (run.ttft_p50_ms, run.ttft_p99_ms))
            rows.append([name, run.requests, percent(run.hit_rate), *waits, f"{run.seconds:.0f} s"])
    print_table(["Two engines", "Requests", "Hit rate", "P50", "P99", "In all"], rows)


async def _replay(
    conversations: list[Conversation], url: str, credential: Callable[[], str]
) -> list[Result]:
    unplayed, results = iter(conversations), []

    async def user() -> None:
        for conversation in unplayed:
            for turn in conversation.turns():
                async with Client(Target(url, credential(), max_tokens=2)) as client:
                    results.append(await client.send(turn))

    await asyncio.gather(*(user() for _ in range(USERS)))
    return results
