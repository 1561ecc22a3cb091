"""The memory that the costliest bodies take in a gateway, and how long they pause another stream.

Each body goes, compressed, to a new gateway that may have 1 GB. Its engine is Ollama with two
tenants, for which the gateway edits a request most. Linux only.
"""

import argparse
import asyncio
import gzip
import re
import resource
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import NamedTuple

import uvloop
from msgspec import structs

from benchmarks.gateway import routers
from benchmarks.gateway.hostile_bodies import MB, bodies
from benchmarks.gateway.routers import CHAT, KEY, Router, chat_body
from benchmarks.rig.canned_engine import canned_engines
from bus.topics import CATALOG

CAP_BYTES = 1 << 30
TOKEN_SECONDS = 0.005


class Cost(NamedTuple):
    status: int
    megabytes: float  # the peak of resident memory, above the idle gateway's
    pause_ms: float  # the longest gap in the other stream


def post(url: str, compressed: bytes) -> int:
    headers = {"Authorization": f"Bearer {KEY}", "Content-Encoding": "gzip"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, compressed, headers)) as reply:
            while reply.read(1 << 16):
                pass
            return int(reply.status)
    except urllib.error.HTTPError as error:
        return error.code


async def stream_for_ever(router: Router, gaps: list[float]) -> None:
    last = time.monotonic()
    while True:
        body = chat_body([{"role": "user", "content": "Hi"}], stream=True)
        call = router.client.call(CHAT, body, "benchmark")
        await call.start()
        while await call.read():
            gaps.append(time.monotonic() - last)
            last += gaps[-1]


def megabytes(router: Router, name: str) -> float:
    status = Path(f"/proc/{router.process.pid}/status").read_text()
    return int(re.findall(rf"{name}:\s*(\d+)", status)[0]) / 1024


async def cost_of(engines: list[str], path: str, body: bytes, options: argparse.Namespace) -> Cost:
    compressed = gzip.compress(body, 1)
    async with routers.ace(engines, engine=options.engine, checkout=options.checkout) as fleet:
        (router,), (key,) = fleet.routers, fleet.catalog.keys
        keys = key, structs.replace(key, id=2, digest="", tenant="other")
        await fleet.link.publish(CATALOG, [structs.replace(fleet.catalog, keys=keys)])
        router.process.rlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        gaps: list[float] = []
        streaming = asyncio.create_task(stream_for_ever(router, gaps))
        await asyncio.sleep(0.1)
        idle = megabytes(router, "VmRSS")
        gaps.clear()
        status = await asyncio.to_thread(post, f"{router.url}/v1/{path}", compressed)
        await asyncio.sleep(0.6)  # work that was put off counts too
        streaming.cancel()
        return Cost(status, megabytes(router, "VmHWM") - idle, 1000 * max(gaps))


async def main(options: argparse.Namespace) -> None:
    print(f"{'':50} status body MB  peak MB  ÷ body  pause ms")
    async with canned_engines(1, TOKEN_SECONDS) as engines:
        for path, name, make in bodies():
            if re.search(options.only, f"{path}: {name}"):
                body = make()
                cost, size = await cost_of(engines, path, body, options), len(body) / MB
                figures = f"{size:7.1f} {cost.megabytes:8.0f} {cost.megabytes / size:7.1f}"
                label = f"{path}: {name}"
                print(f"{label:50} {cost.status:6} {figures} {cost.pause_ms:9.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the bodies to send")
    parser.add_argument("--engine", default="ollama", help="the destination's dialect")
    parser.add_argument("--checkout", type=Path, default=Path(), help="another version of ours")
    uvloop.run(main(parser.parse_args()))
