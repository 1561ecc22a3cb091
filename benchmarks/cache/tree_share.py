"""The share of a real engine's time that goes to the tree, its events included.

python -m benchmarks.cache.tree_share [--model ID] [--policy adaptive] [--reply-tokens 30]
"""

import argparse
import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from inspect import getmembers, isfunction
from time import perf_counter, process_time, thread_time
from typing import Any

import numpy as np

from benchmarks.engine.direct_engine import ask, load, running
from benchmarks.rig.hub_model import SMALL_MODEL
from radix_cache import FULL, Prefix, RadixTree
from workers.engine.cache.config import CacheConfig
from workers.engine.engine import Engine
from workers.engine.models import Model

USERS, CONVERSATIONS, TURNS = 4, 3, 4  # each user has these conversations, one after another
SYSTEM_TOKENS, QUESTION_TOKENS = 1000, 50
POOL_TOKENS = 3072  # small enough that the later conversations evict the earlier


class Stopwatch:
    """Counts the thread's own time: the model has every core, so a call may wait for one."""

    def __init__(self) -> None:
        self.spent: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._running = False

    def watch(self, owner: type, name: str) -> None:
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:  # inside another call, which is timed
                return method(*args, **kwargs)
            self._running, began = True, thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                self.spent[method.__qualname__] += thread_time() - began
                self.calls[method.__qualname__] += 1
                self._running = False

        setattr(owner, name, timed)


async def user(engine: Engine, seed: int, reply_tokens: int) -> None:
    random = np.random.default_rng(seed)
    for _ in range(CONVERSATIONS):
        tokens = np.arange(SYSTEM_TOKENS, dtype=np.int32)
        for _ in range(TURNS):
            question = random.integers(10_000, size=QUESTION_TOKENS, dtype=np.int32)
            tokens = (await ask(engine, np.append(tokens, question), reply_tokens)).tokens


async def serve(model: Model, policy: str, reply_tokens: int) -> tuple[float, float]:
    """Serves every user's turns, and returns the wall-clock seconds and the CPU seconds."""
    async with running(model, CacheConfig({FULL: POOL_TOKENS}, eviction=policy)) as engine:
        began, used = perf_counter(), process_time()
        await asyncio.gather(*(user(engine, seed, reply_tokens) for seed in range(USERS)))
        return perf_counter() - began, process_time() - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="one with full attention only")
    parser.add_argument("--policy", choices=["lru", "adaptive"], default="adaptive")
    parser.add_argument("--reply-tokens", type=int, default=30)
    arguments = parser.parse_args()
    stopwatch = Stopwatch()
    stopwatch.watch(Prefix, "__init__")
    for name, _ in getmembers(RadixTree, isfunction):
        if not name.startswith("_"):
            stopwatch.watch(RadixTree, name)

    model = load(arguments.model)
    total, cpu = asyncio.run(serve(model, arguments.policy, arguments.reply_tokens))
    for name, seconds in stopwatch.spent.items():
        print(f"{name:>24}: {stopwatch.calls[name]:5} calls, {seconds * 1000:6.1f} ms")
    tree = sum(stopwatch.spent.values())
    each = tree / (USERS * CONVERSATIONS * TURNS)
    print(f"The tree took {each * 1000:.2f} ms a request: {tree / total:.2%} of {total:.1f} s,")
    print(f"and {tree / cpu:.2%} of the engine's {cpu:.1f} CPU seconds")


if __name__ == "__main__":
    main()
