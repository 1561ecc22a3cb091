"""Two engines behind the gateway's routing, against the same two taken in turn.

The gateway has no round robin. A grant that names an endpoint sends a request there. A cache
salt for each engine keeps it from pulling what the other holds.
"""

import argparse
import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from benchmarks.peers.flags import scratch
from benchmarks.peers.side_by_side import print_table
from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.workloads.datasets import AGENT
from bus.catalog import DevKey
from bus.grant import Grants
from bus.secret import Secret
from replay.client import Client, Result, Target
from replay.summary import summarize
from replay.table import milliseconds, percent
from replay.workload import Conversation

USERS = 4
CONVERSATIONS = 4


def report(flags: argparse.Namespace, model: Path) -> None:
    conversations = AGENT.read(flags.folder)[: CONVERSATIONS * flags.scale]
    secret, rows = secrets.token_hex(32), []
    grants = Grants(Secret(secret))
    with ExitStack() as stack:
        options, variables = (f"--model={model}", "--engines=2"), {"ACE_SECRET_KEY": secret}
        fleet = stack.enter_context(RunningFleet(scratch(stack), *options, environment=variables))
        urls = cycle(each["url"] for each in fleet.admin("endpoints")["results"])
        key = DevKey(id=0, name="round robin", digest="", tenant="round robin")

        def next_engine(*, pulls: bool) -> Target:
            url = next(urls)
            extra = {} if pulls else {"cache_salt": url}
            return Target(fleet.url, grants.issue(key, time.time(), url), max_tokens=2, extra=extra)

        routings: dict[str, Callable[[], Target]] = {
            "Locality": lambda: Target(fleet.url, fleet.key, max_tokens=2),
            "Round robin": lambda: next_engine(pulls=False),
            "Round robin, with pulls": lambda: next_engine(pulls=True),
        }
        for name, route in routings.items():
            fleet.admin("cache/flush", {})
            run = summarize(asyncio.run(_replay(conversations, route)))
            waits = map(milliseconds, (run.ttft_p50_ms, run.ttft_p99_ms))
            rows.append([name, run.requests, percent(run.hit_rate), *waits, f"{run.seconds:.0f} s"])
    print_table(["Two engines", "Requests", "Hit rate", "P50", "P99", "In all"], rows)


async def _replay(conversations: list[Conversation], route: Callable[[], Target]) -> list[Result]:
    unplayed, results = iter(conversations), []

    async def user() -> None:
        for conversation in unplayed:
            for turn in conversation.turns():
                async with Client(route()) as client:
                    results.append(await client.send(turn))

    await asyncio.gather(*(user() for _ in range(USERS)))
    return results
