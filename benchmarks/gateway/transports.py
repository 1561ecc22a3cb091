"""HTTP against gRPC from a gateway to a real ACE engine, on a short prompt that is cached."""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
import time

import msgspec
import uvloop

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.gateway import routers
from benchmarks.gateway.routers import Router, chat_body
from bus.catalog import Placement
from bus.engine import Launch
from bus.presence import EngineStatus
from tests.parts import MODEL, RedisServer


def when_ready(engine: subprocess.Popen[bytes]) -> EngineStatus:
    for line in engine.stdout or ():
        if (status := msgspec.json.decode(line, type=EngineStatus)).state == "ready":
            return status
    raise SystemExit("The engine did not start.")


async def milliseconds(router: Router, tokens: int) -> float:
    messages = [{"role": "user", "content": "Count to a hundred."}]
    body = chat_body(messages, stream=True, max_tokens=tokens, temperature=0, ignore_eos=True)
    began = time.perf_counter()
    status, reply = await router.post(body)
    if status != 200:
        raise SystemExit(f"A request failed with {status}: {reply[:300]!r}")
    return (time.perf_counter() - began) * 1000


async def main(options: argparse.Namespace) -> None:
    launch = Launch(placement=Placement(name="e", deployment="d", worker="w", model=options.model))
    command = [sys.executable, "-P", "-m", "workers.engine", msgspec.json.encode(launch).decode()]
    async with contextlib.AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer(find_redis_server()))
        environment = {"REDIS_URL": redis.url, "ACE_SECRET_KEY": routers.SECRET_KEY}
        engine = stack.enter_context(routers.running(command, environment, subprocess.PIPE))
        status = await asyncio.to_thread(when_ready, engine)
        gateways = {
            name: (await stack.enter_async_context(routers.ace([url], engine="ace"))).routers[0]
            for name, url in {"HTTP": status.url, "gRPC": status.grpc_url}.items()
        }
        for tokens, rounds in [(1, 100), (32, 4)]:
            before = [router.cpu_seconds() for router in gateways.values()]
            times = [
                [await milliseconds(router, tokens) for router in gateways.values()]
                for _ in range(rounds)
            ]
            columns = zip(gateways.items(), zip(*times, strict=True), before, strict=True)
            for (name, router), column, spent in columns:
                cpu = (router.cpu_seconds() - spent) / rounds * 1000
                median = statistics.median(column)
                print(f"{name}, {tokens:2} tokens: {median:6.1f} ms, gateway CPU {cpu:4.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    uvloop.run(main(parser.parse_args()))
