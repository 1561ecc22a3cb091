"""Measure an engine's peak memory, from its start until requests have filled its pool. Linux only.

python -m benchmarks.engine.memory [--model ID_OR_FOLDER] [--quantization none int8 mxfp4]
"""

import argparse
import asyncio
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import aiohttp
import msgspec

from ace_fleet.launch.redis_server import find_redis_server
from ace_kernels.quantization import Quantization
from benchmarks.gateway.routers import SECRET_KEY, running
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from bus.catalog import EngineOptions, Placement
from bus.engine import Launch
from bus.presence import EngineStatus
from bus.secret import Secret
from tests.parts import RedisServer
from workers.engine.models import read_config

STREAMS = 8
REPLY_TOKENS = 8


async def fill_pool(url: str, tokens: int) -> None:
    headers = {"Authorization": f"Bearer {Secret(SECRET_KEY).engine_token}"}
    async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as session:

        async def complete(stream: int) -> None:
            prompt = str(stream) + " the" * (tokens // STREAMS - 2 * REPLY_TOKENS)
            body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            async with session.post("/v1/completions", json=body) as response:
                await response.read()

        await asyncio.gather(*map(complete, range(STREAMS)))


def peak_bytes(pid: int) -> int:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


def peaks(folder: Path, options: EngineOptions, redis_url: str) -> tuple[int, int]:
    """The engine's peak memory once it is ready, and again after the requests."""
    placement = Placement(name="e", deployment="d", worker="w", model=str(folder), options=options)
    launch = msgspec.json.encode(Launch(placement=placement)).decode()
    command = [sys.executable, "-P", "-m", "workers.engine", launch]
    environment = {"REDIS_URL": redis_url, "ACE_SECRET_KEY": SECRET_KEY}
    with running(command, environment, subprocess.PIPE) as engine:
        statuses = (msgspec.json.decode(line, type=EngineStatus) for line in engine.stdout or ())
        url = next(status.url for status in statuses if status.state == "ready")
        loading = peak_bytes(engine.pid)
        asyncio.run(fill_pool(url, options.kv_tokens or 0))
        return loading, peak_bytes(engine.pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    formats = get_args(Quantization)
    parser.add_argument("--quantization", nargs="+", choices=formats, default=formats)
    parser.add_argument("--kv-tokens", type=int, default=1024)
    options = parser.parse_args()

    folder = fetch_model(options.model)
    config = read_config(folder)
    pool = options.kv_tokens * sum(config.slot_bytes("auto", "cpu").values())
    print(f"| MB | Weights | Pool | Peak, loading | Peak, serving | Beyond both |\n|{' --- |' * 6}")
    with RedisServer(find_redis_server()) as redis:
        for name in options.quantization:
            weights = config.weight_bytes("auto", name, "cpu")
            engine = EngineOptions(kv_tokens=options.kv_tokens, quantization=name)
            loading, serving = peaks(folder, engine, redis.url)
            sizes = (weights, pool, loading, serving, serving - weights - pool)
            print(f"| {name} | {' | '.join(f'{size / 1e6:,.0f}' for size in sizes)} |", flush=True)


if __name__ == "__main__":
    main()
