"""A real engine in this process, asked in token ids, for measurements that need no server."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import perf_counter

from benchmarks.rig.hub_model import fetch_model
from bus.cache import Flow
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.cache.reuse_limits import ReuseLimits, Tokens
from workers.engine.engine import Engine
from workers.engine.models import Model, load_model
from workers.engine.runner import ModelRunner
from workers.engine.sampling.sampler import Sampler, SamplingParams
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Answer:
    tokens: Tokens  # the prompt and the reply
    cached_tokens: int
    first_token_seconds: float


def load(name: str, threads: int = 2) -> Model:
    return load_model(fetch_model(name), threads=threads, device="cpu")


@asynccontextmanager
async def running(model: Model, config: CacheConfig) -> AsyncIterator[Engine]:
    pools = model.new_pools(config.device)
    engine = Engine(ModelRunner(model, pools), PrefixCache(pools, config), SchedulerConfig())
    stepping = asyncio.create_task(engine.run())
    try:
        yield engine
    finally:
        await engine.cache.close(0)
        stepping.cancel()


async def ask(engine: Engine, prompt: Tokens, reply_tokens: int = 1, pull_from: str = "") -> Answer:
    sequence = Sequence(
        prompt,
        max_tokens=reply_tokens,
        end_tokens=frozenset(),
        sampler=Sampler(SamplingParams(temperature=0)),
        flow=Flow(),
        reuse=ReuseLimits("salt:tenant", limit=sys.maxsize, pull_from=pull_from),
    )
    began = perf_counter()
    with engine.submit(sequence) as next_output:
        await next_output()
        seconds = perf_counter() - began
        for _ in range(reply_tokens - 1):
            await next_output()
    return Answer(sequence.tokens, sequence.cached_tokens, seconds)
