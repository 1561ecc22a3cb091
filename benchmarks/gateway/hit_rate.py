"""Hit rate and balance over four engines with small caches, behind two replicas of each router.

The yardstick is one engine with all four caches pooled. No router is told the caches' size.
A workload is what `ace-fleet bench` takes.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import random
from collections.abc import Sequence
from pathlib import Path

import psutil
import uvloop

from benchmarks.gateway import routers
from benchmarks.gateway.routers import Router, chat_body
from benchmarks.rig.canned_engine import SGLANG_PAGES
from gateway.simulator.json_lines import numbered_lines
from gateway.upstream import transport_for
from replay.workload import parse_conversations
from tests.mock_engine import MockEngine

ENGINES = 4
REPLICAS = 2

Conversation = list[bytes]  # the body of each turn


def bodies_of(path: Path) -> list[Conversation]:
    with path.open("rb") as file:
        conversations = parse_conversations(numbered_lines(file))
    return [[chat_body(turn.messages) for turn in each.turns()] for each in conversations]


async def replay(conversations: list[Conversation], replicas: Sequence[Router], users: int) -> None:
    """Each request goes to the next replica, as behind a plain load balancer."""
    waiting, turns = iter(conversations), itertools.cycle(replicas)

    async def user() -> None:
        for conversation in waiting:
            for body in conversation:
                status, reply = await next(turns).post(body)
                if status != 200:
                    raise SystemExit(f"A request failed with {status}: {reply[:300]!r}")

    await asyncio.gather(*(user() for _ in range(users)))


async def measure(name: str, conversations: list[Conversation], options: argparse.Namespace) -> str:
    count = 1 if name == "one pooled cache" else ENGINES
    engines = [
        MockEngine(
            capacity_tokens=options.cache_tokens * ENGINES // count,
            prefill_seconds=20e-6,
            token_seconds=0.001,
            reply=" ".join(["word"] * 32),
            pages=SGLANG_PAGES,
        )
        for _ in range(count)
    ]
    urls = [engine.url for engine in engines]
    async with contextlib.AsyncExitStack() as stack:
        for engine in engines:
            await stack.enter_async_context(engine)
        if name == "ACE Fleet":
            replicas = (await stack.enter_async_context(routers.ace(urls, REPLICAS))).routers
        elif name == "sglang-router":
            starts = [routers.sglang_router(options.sglang_router, urls) for _ in range(REPLICAS)]
            replicas = [await stack.enter_async_context(start) for start in starts]
        else:
            replicas = [Router(psutil.Process(), transport_for(urls[0], urls[0], ""))]
        await replay(conversations, replicas, options.users)

    requests = [request for engine in engines for request in engine.requests]
    hits = sum(each.cached_tokens for each in requests) / sum(
        each.prompt_tokens for each in requests
    )
    busiest = max(len(engine.requests) for engine in engines) * count / len(requests)
    return f"  {name:18} {hits:6.1%} hits   busiest engine {busiest:.2f} times the mean"


async def main(options: argparse.Namespace) -> None:
    logging.getLogger("aiohttp.server").disabled = True  # sglang-router tries gRPC on each engine
    conversations = [conversation for path in options.workloads for conversation in bodies_of(path)]
    if options.seed:
        random.Random(options.seed).shuffle(conversations)
    print(f"{sum(map(len, conversations))} requests, {options.users} users at once")
    for name in ["one pooled cache", "ACE Fleet"] + ["sglang-router"] * bool(options.sglang_router):
        print(await measure(name, conversations, options), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path, help="mixed into one run")
    routers.add_peer_arguments(parser, "sglang-router")
    parser.add_argument("--cache-tokens", type=int, default=32_768, help="for each engine")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--seed", type=int, default=1, help="of the shuffle; 0 keeps file order")
    uvloop.run(main(parser.parse_args()))
