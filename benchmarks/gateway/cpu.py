"""CPU time for each proxied request, with keys and metering on, beside other routers.

Every prompt is new: a shared head, then 1 KB that no other has. Two engines stand behind each
router, and the routers take turns within each round.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks.gateway import routers
from benchmarks.gateway.routers import Router, chat_body
from benchmarks.rig.canned_engine import canned_engines

WORDS = [
    "the",
    "a",
    "of",
    "cache",
    "prefix",
    "token",
    '"quoted"',
    "line\n",
    "[list]",
    "{key}",
    "café",
]
PLACEHOLDER = b"@" * 32


@dataclass(frozen=True)
class Case:
    name: str
    body: bytes


def text(characters: int) -> str:
    return " ".join(random.choices(WORDS, k=characters // 4))[:characters]


def case(name: str, history: list[int], stream: bool = False) -> Case:
    """`history` has the lengths of the messages before the new one."""
    roles = ["system", *["user", "assistant"] * len(history)]
    messages = [{"role": r, "content": text(n)} for r, n in zip(roles, history, strict=False)]
    messages.append({"role": "user", "content": PLACEHOLDER.decode() + text(860)})
    return Case(name, chat_body(messages, stream=stream))


async def milliseconds(router: Router, case: Case, seconds: float, clients: int) -> float:
    head, tail = case.body.split(PLACEHOLDER)
    deadline, served = time.monotonic() + seconds, 0

    async def client() -> None:
        nonlocal served
        while time.monotonic() < deadline:
            status, reply = await router.post(b"%b%032x%b" % (head, random.getrandbits(128), tail))
            if status != 200 or b"word" not in reply:
                raise SystemExit(f"A request failed with {status}: {reply[:300]!r}")
            served += 1

    await router.client.close()  # its connections may have timed out since its last turn
    before = router.cpu_seconds()
    await asyncio.gather(*(client() for _ in range(clients)))
    await asyncio.sleep(0.3)  # work that was put off counts too
    return (router.cpu_seconds() - before) / served * 1000


async def main(options: argparse.Namespace) -> None:
    random.seed(0)
    cases = [
        case("2 KB", [860]),
        case("200 KB, 2 messages", [175_000]),
        case("200 KB, 100 messages", [1750] * 99),
        case("200 KB, 400 messages", [410] * 399),
        case("stream of 64 tokens", [860], stream=True),
    ]
    async with contextlib.AsyncExitStack() as stack:
        engines = await stack.enter_async_context(canned_engines(2))
        fleet = await stack.enter_async_context(routers.ace(engines, keys=options.keys))
        contenders = {"ACE Fleet": fleet.routers[0]}
        for name, start, venv in [
            ("sglang-router", routers.sglang_router, options.sglang_router),
            ("LiteLLM", routers.litellm, options.litellm),
        ]:
            if venv:
                contenders[name] = await stack.enter_async_context(start(venv, engines))
        if options.before:
            earlier = routers.ace(engines, checkout=options.before, keys=options.keys)
            contenders["ACE before"] = (await stack.enter_async_context(earlier)).routers[0]

        print(f"{'CPU ms a request':22}", *(f"{name:>14}" for name in contenders), "  ÷ the second")
        for each in cases:
            rounds = [
                [
                    await milliseconds(router, each, seconds, options.clients)
                    for router in contenders.values()
                ]
                for seconds in [0.1] + [options.seconds] * options.rounds
            ]
            medians = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
            ratio = f"{medians[0] / medians[1]:14.2f}" if len(medians) > 1 else ""
            print(f"{each.name:22}", *(f"{median:14.3f}" for median in medians), ratio, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    routers.add_peer_arguments(parser, "sglang-router", "litellm")
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="another version of ours")
    parser.add_argument("--keys", type=int, default=0, help="spread the requests over this many")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each router and round")
    uvloop.run(main(parser.parse_args()))
