"""Agents that outgrow a real engine's cache, behind two gateways and behind two sglang-routers.

The cache holds about five conversations. Each agent sends its next turn after a pause, to the
next replica. A turn that still waits at the end counts in the waits, with its wait so far.
"""

import argparse
import asyncio
import contextlib
import logging
import random
import secrets
import shlex
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
import uvloop
from aiohttp import web

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.gateway import routers
from benchmarks.peers.flags import scratch
from benchmarks.peers.servers import vllm
from benchmarks.rig.canned_engine import MODEL
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from benchmarks.rig.process import free_port
from benchmarks.rig.running_fleet import RunningFleet
from bus.engine import DIRECTIVE_FIELD
from bus.secret import Secret
from replay.client import Client, Result, Target
from replay.workload import Conversation, Turn
from tests.parts import RedisServer
from workers.machine.devices import count_cores

CACHE_TOKENS = 5120
OPENING_WORDS = (500, 900)  # each word is one token
STEP_WORDS = 8
SESSION_TURNS = (10, 30)
REPLY_TOKENS = 6
MEAN_PAUSE_SECONDS = 1.0
START_GAP_SECONDS = 0.1
VLLM_BLOCK_TOKENS = 32
WORDS = "file test line code name type list read open call fix run error value path data".split()  # noqa: SIM905

Contenders = dict[str, list[Target]]


def turns_of_agent(rng: random.Random, run: str) -> Iterator[Turn]:
    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}

    while True:
        messages = [message("user", rng.randint(*OPENING_WORDS))]
        messages[0]["content"] = f"{run} {messages[0]['content']}"
        for _ in range(rng.randint(*SESSION_TURNS)):
            messages += [message("assistant", REPLY_TOKENS), message("user", STEP_WORDS)]
        yield from Conversation(messages).turns()


async def measure(targets: Sequence[Target], agents: int, seconds: float) -> str:
    """Every contender gets the same conversations and pauses, behind a first word of its own."""
    results: list[Result] = []
    unanswered: dict[int, float] = {}  # when each agent sent the turn that it is waiting for
    run, extra = secrets.token_hex(4), {"ignore_eos": True}

    async def agent(number: int, clients: Iterator[Client]) -> None:
        pauses = random.Random(-number - 1)
        await asyncio.sleep(number * START_GAP_SECONDS)
        for turn in turns_of_agent(random.Random(number), run):
            unanswered[number] = time.perf_counter()
            result = await next(clients).send(turn)
            if result.error:
                raise SystemExit(f"A request failed: {result.error}")
            del unanswered[number]
            results.append(result)
            await asyncio.sleep(min(pauses.expovariate(1), 3) * MEAN_PAUSE_SECONDS)

    async with contextlib.AsyncExitStack() as stack:
        targets = [replace(each, max_tokens=REPLY_TOKENS, extra=extra) for each in targets]
        clients = cycle([await stack.enter_async_context(Client(each)) for each in targets])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(agent(number, clients) for number in range(agents)))
        ended = time.perf_counter()
        last = next(turns_of_agent(random.Random(), run))
        await next(clients).send(last)  # once it is answered, the engine is idle again
    waits = [each.first_token or each.seconds for each in results]
    waits += [ended - sent_at for sent_at in unanswered.values()]
    cached = sum(each.cached_tokens or 0 for each in results)
    hits = cached / sum(each.prompt_tokens or 0 for each in results)
    p50, p99, worst = np.percentile(waits, [50, 99, 100])
    first_token = f"P50 {p50:.2f} s, P99 {p99:.1f} s, worst {worst:.1f} s"
    return f"{len(results):5} turns, {hits:4.0%} hits, first token {first_token}"


async def sglang_routers(stack: contextlib.AsyncExitStack, venv: Path, engine: str) -> list[Target]:
    started = [
        await stack.enter_async_context(routers.sglang_router(venv, [engine])) for _ in range(2)
    ]
    return [Target(each.url, model=MODEL) for each in started]


@contextlib.asynccontextmanager
async def on_vllm(options: argparse.Namespace) -> AsyncIterator[Contenders]:
    """The gateways are not told the cache's size: they read it from the engine's metrics."""
    flags = [f"--served-model-name={MODEL}", "--max-model-len=2048", "--enforce-eager"]
    flags += [f"--block-size={VLLM_BLOCK_TOKENS}", *shlex.split(options.vllm_flags)]
    flags += [f"--num-gpu-blocks-override={CACHE_TOKENS // VLLM_BLOCK_TOKENS}"]
    async with contextlib.AsyncExitStack() as stack:
        folder = scratch(stack.enter_context(contextlib.ExitStack()))
        model = fetch_model(SMALL_MODEL)
        engine = stack.enter_context(vllm(options.vllm, model, folder, count_cores(), *flags))
        fleet = await stack.enter_async_context(routers.ace([engine.url], 2))
        yield {
            "sglang-router": await sglang_routers(stack, options.sglang_router, engine.url),
            "ACE Fleet": [Target(each.url, routers.KEY, MODEL) for each in fleet.routers],
        }


@contextlib.asynccontextmanager
async def with_directive(engine: str) -> AsyncIterator[str]:
    """A relay to an ACE engine, which caches only under a directive. sglang-router drops that."""
    headers = {"Authorization": f"Bearer {Secret(routers.SECRET_KEY).engine_token}"}
    directive = {DIRECTIVE_FIELD: {"namespace": "peer", "tenant": "peer"}}

    async def relay(request: web.Request) -> web.StreamResponse:
        body = await request.json() | directive if request.can_read_body else None
        async with session.request(request.method, engine + request.path, json=body) as reply:
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    app, port = web.Application(), free_port()
    app.router.add_route("*", "/{path:.*}", relay)
    runner = web.AppRunner(app, handler_cancellation=True)
    async with aiohttp.ClientSession(headers=headers) as session:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            await runner.cleanup()


@contextlib.asynccontextmanager
async def on_ace_engine(options: argparse.Namespace) -> AsyncIterator[Contenders]:
    async with contextlib.AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer(find_redis_server()))
        environment = {"REDIS_URL": redis.url, "ACE_SECRET_KEY": routers.SECRET_KEY}
        folder = scratch(stack.enter_context(contextlib.ExitStack()))
        flags = f"--model={SMALL_MODEL}", f"--kv-tokens={CACHE_TOKENS}"
        fleet = stack.enter_context(RunningFleet(folder, *flags, environment=environment))
        second = await stack.enter_async_context(routers.gateway(environment, page="/readyz"))
        engine = fleet.admin("endpoints")["results"][0]["url"]
        engine = await stack.enter_async_context(with_directive(engine))
        yield {
            "sglang-router": await sglang_routers(stack, options.sglang_router, engine),
            "ACE Fleet": [Target(url, fleet.key) for url in (fleet.url, second.url)],
        }


async def main(options: argparse.Namespace) -> None:
    logging.getLogger("aiohttp.server").disabled = True  # sglang-router tries gRPC on each engine
    async with (on_vllm if options.vllm else on_ace_engine)(options) as contenders:
        for agents in options.agents:
            for name, targets in contenders.items():
                figures = await measure(targets, agents, options.seconds)
                print(f"{agents:3} agents  {name:14} {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang-router", type=Path, metavar="VENV", required=True)
    parser.add_argument("--vllm", type=Path, help="the executable; without it, an ACE engine runs")
    parser.add_argument("--vllm-flags", default="--dtype=float32")
    parser.add_argument("--agents", type=int, nargs="+", default=[3, 16])
    parser.add_argument("--seconds", type=float, default=120.0, help="for each run")
    uvloop.run(main(parser.parse_args()))
