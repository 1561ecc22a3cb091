"""What one gateway process bears: restarts, open streams, unique prompts and large bodies."""

import argparse
import asyncio
import contextlib
import itertools
import time
from collections import Counter

import uvloop

from benchmarks.gateway import routers
from benchmarks.gateway.routers import Fleet, Router, chat_body
from benchmarks.rig.canned_engine import canned_engines
from bus.topics import GATEWAYS
from gateway.server import allow_open_files
from tests.mock_engine import MockEngine
from tests.parts import eventually


def question(number: int, **fields: object) -> bytes:
    content = f"Question {number}. " + "Some words to fill the prompt. " * 32
    return chat_body([{"role": "user", "content": content}], **fields)


async def outcome(router: Router, body: bytes) -> str:
    status, reply = await router.post(body)
    return "served" if status == 200 and reply.endswith(b"[DONE]\n\n") else f"failed with {status}"


async def restarts(options: argparse.Namespace) -> None:
    """Drains, stops and starts each of four engines in turn, behind two replicas under load."""
    engines = [MockEngine(token_seconds=0.01) for _ in range(4)]
    outcomes: Counter[str] = Counter()
    finished, numbers = asyncio.Event(), itertools.count()

    async def client(router: Router) -> None:
        while not finished.is_set():
            outcomes[await outcome(router, question(next(numbers), stream=True))] += 1

    async with contextlib.AsyncExitStack() as stack:
        for engine in engines:
            await stack.enter_async_context(engine)
        fleet = await stack.enter_async_context(routers.ace([each.url for each in engines], 2))
        clients = asyncio.gather(*map(client, fleet.routers * 16))
        for engine in engines:
            await fleet.drain(engine.url)
            await eventually(lambda url=engine.url: _is_drained(fleet, url))
            await engine.stop()
            await asyncio.sleep(1.5)
            await engine.start()
            await fleet.drain()
            await eventually(lambda engine=engine: engine.active)
        finished.set()
        await clients
    print(f"4 engines drained and restarted under 32 clients: {dict(outcomes)}")


async def _is_drained(fleet: Fleet, url: str) -> bool:
    heartbeats = await fleet.link.present(GATEWAYS)
    views = [each for heartbeat in heartbeats for each in heartbeat.endpoints if each.url == url]
    return len(views) == len(fleet.routers) and all(v.draining and not v.in_flight for v in views)


async def streams(options: argparse.Namespace) -> None:
    """Opens all streams at once. Each has 64 tokens, ten a second."""
    async with canned_engines(2, token_seconds=0.1) as engines, routers.ace(engines) as fleet:
        router, began = fleet.routers[0], time.monotonic()
        bodies = [question(number, stream=True) for number in range(options.streams)]
        outcomes = asyncio.gather(*(outcome(router, body) for body in bodies))
        most_open, megabytes = 0, 0.0
        while not outcomes.done():
            for heartbeat in await fleet.link.present(GATEWAYS):
                most_open = max(most_open, sum(each.in_flight for each in heartbeat.endpoints))
            megabytes = max(megabytes, router.megabytes())
            await asyncio.wait([outcomes], timeout=0.25)
        seconds = time.monotonic() - began
    print(f"{most_open} streams open at once: {dict(Counter(await outcomes))}")
    print(f"{seconds:.1f} s for replies that take 6.5 s alone; at most {megabytes:.0f} MB")


async def memory(options: argparse.Namespace) -> None:
    """Sends prompts that never recur. Nobody takes the usage records, so their buffer fills."""
    head, tail = question(0).split(b"Question 0")
    async with canned_engines(4) as engines, routers.ace(engines) as fleet:
        router, step = fleet.routers[0], options.prompts // 10

        async def client(numbers: range) -> None:
            for number in numbers:
                status, reply = await router.post(b"%b%d%b" % (head, number, tail))
                if status != 200:
                    raise SystemExit(f"A request failed with {status}: {reply[:300]!r}")

        for start in range(0, options.prompts, step):
            await asyncio.gather(*(client(range(start + n, start + step, 32)) for n in range(32)))
            print(f"{start + step:>9,} prompts {router.megabytes():5.0f} MB", flush=True)


async def sizes(options: argparse.Namespace) -> None:
    """Times bodies of growing size, and the refusal of those past each limit."""

    def messages(count: int, characters: int) -> bytes:
        content = 'f("x") = [y]\n' * (characters // 16)
        return chat_body([{"role": "user", "content": content}] * count)

    bodies = {
        **{f"1 message, {mb} MB": messages(1, mb << 20) for mb in (1, 8, 31)},
        **{f"{count:,} messages": messages(count, 256) for count in (200, 2_000, 20_000)},
        "33 MB": messages(1, 33 << 20),
        "500,000 messages": messages(500_000, 0),
        "nested 10,000,000 deep": b"[" * 10_000_000 + b"]" * 10_000_000,
    }
    async with canned_engines(2) as engines, routers.ace(engines) as fleet:
        for name, body in bodies.items():
            times = []
            for _ in range(3):
                began = time.perf_counter()
                status, _ = await fleet.routers[0].post(body)
                times.append(time.perf_counter() - began)
            print(f"{name:24} {status} in {min(times) * 1000:6.1f} ms")


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (restarts, streams, memory, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--streams", type=int, default=2_000)
    parser.add_argument("--prompts", type=int, default=1_000_000)
    arguments = parser.parse_args()
    allow_open_files()
    uvloop.run(trials[arguments.trial](arguments))
