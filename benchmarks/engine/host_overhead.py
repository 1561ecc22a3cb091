"""What the host costs a GPU engine: 256 sampled streams, on a stand-in that takes 10 ms a step.

The streams are read in the engine's own process, and then over HTTP by clients in another.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import statistics
import sys
import time
from contextlib import AsyncExitStack
from ctypes import c_int64
from multiprocessing.sharedctypes import RawValue
from typing import Any

import uvloop

from ace_kernels import FULL
from benchmarks.engine.stand_in import StandInStream, random_words, stand_in_model
from benchmarks.peers.side_by_side import print_table
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from bus.cache import Flow
from workers.engine.api.http import serve_http
from workers.engine.api.service import Service
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.cache.reuse_limits import ReuseLimits, Tokens
from workers.engine.engine import Engine
from workers.engine.runner import ModelRunner
from workers.engine.sampling.sampler import Sampler, SamplingParams
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.sequence import Sequence
from workers.engine.text.vocabulary import Vocabulary, read_vocabulary

STREAMS = 256
REPLY_TOKENS = 4000  # More than a run takes.
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
COLUMNS = ["Read", "Tokens a second", "Idle a step, mean", "P99", "Engine CPU a token"]


async def _read_in_process(engine: Engine, prompt: Tokens, count: c_int64) -> None:
    sequence = Sequence(
        prompt,
        max_tokens=REPLY_TOKENS,
        end_tokens=frozenset(),
        sampler=Sampler(SamplingParams(**SAMPLING)),
        reuse=ReuseLimits("salt:tenant", limit=sys.maxsize),
        flow=Flow(),
    )
    with engine.submit(sequence) as next_output:
        while await next_output():
            count.value += 1


def _read_over_http(port: int, bodies: list[bytes], count: c_int64) -> None:
    """Counts events that carry text. It parses no JSON, so as to leave the engine its core."""

    class Client(asyncio.Protocol):
        def data_received(self, data: bytes) -> None:
            count.value += data.count(b'"content":')

    async def read() -> None:
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: engine\r\nAuthorization: Bearer key\r\n"
        )
        for body in bodies:
            loop = asyncio.get_running_loop()
            transport, _ = await loop.create_connection(Client, "127.0.0.1", port)
            transport.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        await asyncio.Event().wait()

    uvloop.run(read())


def _chat_body(text: str) -> bytes:
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": REPLY_TOKENS}
    cache = {"namespace": "salt", "tenant": "tenant"}
    return json.dumps(request | SAMPLING | {"stream": True, "ace_cache": cache}).encode()


async def _steady_figures(
    engine: Engine, stream: StandInStream, count: c_int64, seconds: float
) -> list[str]:
    async with asyncio.timeout(300):
        while sum(each.num_output_tokens > 20 for each in engine.scheduler.running) < STREAMS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    began, cpu, tokens = time.monotonic(), time.process_time(), count.value
    await asyncio.sleep(seconds)
    ended, cpu, tokens = time.monotonic(), time.process_time() - cpu, count.value - tokens
    gaps = [1000 * gap for at, gap in stream.gaps if began <= at <= ended]
    return [
        f"{tokens / (ended - began):,.0f}",
        f"{statistics.fmean(gaps):.2f} ms",
        f"{statistics.quantiles(gaps, n=100, method='inclusive')[-1]:.2f} ms",
        f"{cpu / tokens * 1e6:.0f} µs",
    ]


async def _measure(vocabulary: Vocabulary, flags: argparse.Namespace, *, http: bool) -> list[str]:
    vocab_size = vocabulary.tokenizer.get_vocab_size()
    model, stream = stand_in_model(vocab_size)
    config = CacheConfig({FULL: STREAMS * (2 * flags.prompt_tokens + REPLY_TOKENS)})
    pools = model.new_pools(config.device)
    runner = ModelRunner(model, pools, model.steps(pools))
    engine = Engine(
        runner, PrefixCache(pools, config), SchedulerConfig.of("cuda", speculation=True)
    )
    prompts = [random_words(flags.prompt_tokens, vocab_size, n) for n in range(STREAMS)]
    async with AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(engine.run()).cancel)
        engine.gc.freeze_and_disable()
        count = RawValue(c_int64)
        if http:
            listener = socket.create_server(("127.0.0.1", 0))
            service = Service(engine, vocabulary, "stand-in", "key")
            await stack.enter_async_context(serve_http(service, listener, grace=0))
            bodies = [_chat_body(vocabulary.tokenizer.decode(each.tolist())) for each in prompts]
            arguments = listener.getsockname()[1], bodies, count
            clients = multiprocessing.get_context("spawn").Process(
                None, _read_over_http, None, arguments
            )
            clients.start()
            stack.callback(clients.kill)
        else:
            for prompt in prompts:
                stack.callback(asyncio.create_task(_read_in_process(engine, prompt, count)).cancel)
        return await _steady_figures(engine, stream, count, flags.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=5)
    flags = parser.parse_args()
    vocabulary = read_vocabulary(fetch_model(SMALL_MODEL))
    rows = [
        [name, *uvloop.run(_measure(vocabulary, flags, http=http))]
        for name, http in (("in the process", False), ("over HTTP", True))
    ]
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
