"""The share of a real engine's time that goes to the tree, its events included.

python -m benchmarks.tree_share [--model ID] [--policy adaptive]
"""

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from radix_cache import Full, Prefix, RadixTree
from workers.engine.cache.scope import Scope
from workers.engine.engine import Engine
from workers.engine.models import PAGE_TOKENS, load_model
from workers.engine.runner import Runner
from workers.engine.sampling import Sampler, Sampling
from workers.engine.scheduling.scheduler import Limits
from workers.engine.scheduling.sequence import Sequence

USERS, CONVERSATIONS, TURNS = 4, 3, 4  # each user has these conversations, one after another
SYSTEM_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 1000, 50, 30
POOL_TOKENS = 3072  # small enough that the later conversations evict the earlier

spent: dict[str, float] = {}
calls: Counter[str] = Counter()


def time_calls(owner: type, name: str) -> None:
    method: Callable[..., Any] = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        result = method(*args, **kwargs)
        spent[name] = spent.get(name, 0) + perf_counter() - began
        calls[name] += 1
        return result

    setattr(owner, name, timed)


async def user(engine: Engine, seed: int) -> None:
    random = np.random.default_rng(seed)
    for _ in range(CONVERSATIONS):
        tokens = np.arange(SYSTEM_TOKENS, dtype=np.int32)
        for _ in range(TURNS):
            question = random.integers(10_000, size=QUESTION_TOKENS, dtype=np.int32)
            sequence = Sequence(
                np.concatenate([tokens, question]),
                max_tokens=REPLY_TOKENS,
                end_tokens=frozenset(),
                sampler=Sampler(Sampling(temperature=0)),
                scope=Scope("tenant:salt", limit=sys.maxsize),
            )
            with engine.submit(sequence) as next_output:
                for _ in range(REPLY_TOKENS):
                    await next_output()
            tokens = sequence.tokens


async def serve(engine: Engine) -> float:
    loop = asyncio.create_task(engine.run())
    began = perf_counter()
    await asyncio.gather(*(user(engine, seed) for seed in range(USERS)))
    loop.cancel()
    return perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--policy", choices=["lru", "adaptive"], default="adaptive")
    arguments = parser.parse_args()
    folder = snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"])
    model = load_model(Path(folder), dtype="auto", threads=2, device="cpu")
    engine = Engine(Runner(model, POOL_TOKENS // PAGE_TOKENS), Limits())
    cache = engine.cache
    cache.tree = RadixTree(
        Full(POOL_TOKENS), policy=arguments.policy, on_event=cache.journal.record
    )
    for name in ("match", "acquire", "slots", "insert", "release", "evict", "protect"):
        time_calls(RadixTree, name)
    time_calls(Prefix, "__init__")

    total = asyncio.run(serve(engine))
    for name, seconds in spent.items():
        print(f"{name:>10}: {calls[name]:5} calls, {seconds * 1000:6.1f} ms")
    tree = sum(spent.values())
    each = tree / (USERS * CONVERSATIONS * TURNS)
    print(f"The tree took {tree / total:.2%} of {total:.1f} s, or {each * 1000:.2f} ms a request")


if __name__ == "__main__":
    main()
