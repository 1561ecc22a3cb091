"""Time to first token of one long prefix: prefilled, on the device, loaded back, and pulled.

python -m benchmarks.cache.load_back [--model ID] [--tokens 2000] [--rounds 3] [--folder DIR]
"""

import argparse
import asyncio
import os
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.cache.direct_engine import ask, load, running
from benchmarks.rig.hub_model import SMALL_MODEL
from radix_cache import Tier
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.peers.messages import PATH
from workers.engine.cache.reuse_limits import Tokens
from workers.engine.engine import Engine
from workers.engine.models import Model
from workers.engine.startup.sizing import Footprint

NEW_TOKENS = 30  # after the prefix, in every request


@asynccontextmanager
async def served(engine: Engine) -> AsyncIterator[str]:
    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=await engine.cache.export(await request.read()))

    app = web.Application()
    app.router.add_post(PATH, answer)
    async with TestServer(app) as server:
        yield str(server.make_url(""))


def drop_page_cache(folder: Path) -> None:
    """Evicts the tier's files from the page cache, so that the next read comes from the disk."""
    for path in folder.glob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure(model: Model, length: int, rounds: int, folder: Path) -> dict[str, list[float]]:
    sizes = Footprint(0, model.config.slot_bytes("auto", "cpu"), model.config.window)
    # Any prompt of this length pushes the last off the device, as traffic would.
    config = CacheConfig(sizes.slots(length + 4 * NEW_TOKENS), sizes.window, eviction="lru")
    lower = sizes.slots(4 * length)
    random = np.random.default_rng(0)
    seconds: dict[str, list[float]] = defaultdict(list)

    def words(count: int) -> Tokens:
        return random.integers(model.config.vocab_size, size=count, dtype=np.int32)

    async def timed(way: str, engine: Engine, prefix: Tokens, source: str = "") -> None:
        await engine.wait_until_drained()
        engine.cache.audit()  # which also waits for the demotions
        answer = await ask(engine, np.append(prefix, words(NEW_TOKENS)), pull_from=source)
        if way != "prefill" and answer.cached_tokens < length:
            raise SystemExit(f"{way}: only {answer.cached_tokens} of {length} tokens were reused")
        seconds[way].append(answer.first_token_seconds)

    async with (
        running(model, config) as source,
        served(source) as url,
        running(model, replace(config, host=lower)) as host,
        running(model, replace(config, disk=lower, folder=folder)) as disk,
    ):
        for _ in range(rounds):
            first, second = words(length), words(length)
            for prefix in (first, second):
                await timed("prefill", source, prefix)
                await timed(Tier.DEVICE, source, prefix)
                for engine in (host, disk):
                    await timed("another engine", engine, prefix, url)
            await timed(Tier.HOST, host, first)
            await timed("disk, in the page cache", disk, first)
            disk.cache.audit()
            drop_page_cache(folder)
            await timed("disk, read afresh", disk, second)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="one with full attention only")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    arguments = parser.parse_args()
    model = load(arguments.model)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        seconds = asyncio.run(measure(model, arguments.tokens, arguments.rounds, Path(folder)))
    print(f"{model.backend}: {arguments.tokens:,} tokens, then {NEW_TOKENS} new ones\n")
    print("| The prefix comes from | First token, ms | Times faster than prefill |")
    print("| --- | ---: | ---: |")
    for way, each in seconds.items():
        faster = median(seconds["prefill"]) / median(each)
        print(f"| {way} | {median(each) * 1000:,.0f} | {faster:.1f} |")


if __name__ == "__main__":
    main()
