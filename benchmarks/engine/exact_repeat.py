"""Time to the first token of a prompt that is wholly cached: inside the engine, and from a client.

python -m benchmarks.engine.exact_repeat [--model ID] [--rounds 100]

Inside the engine, the clock runs from the request's body to the bytes of its first event. Through
the gateway, it runs from sending the request on an open connection to reading that event.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import uvloop

from benchmarks.engine.direct_engine import load, running
from benchmarks.rig.hub_model import SMALL_MODEL
from benchmarks.rig.running_fleet import RunningFleet
from workers.engine.api.service import Service
from workers.engine.cache.config import CacheConfig
from workers.engine.startup.sizing import Footprint
from workers.engine.startup.source import ModelSource
from workers.engine.text.vocabulary import read_vocabulary

CHAT = "/v1/chat/completions"
WORDS = "time year people way day man thing world life hand part child eye place work week"
TEXT = " ".join(random.Random(0).choices(WORDS.split(), k=1_980))  # a token each, for SmolLM2
SAMPLINGS: dict[str, dict[str, object]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9},
}
PAUSE_SECONDS = 0.02  # so that each request finds every process asleep
# As the gateway would mark this prompt.
MARKS = [[at, 0, at] for at in range(512, len(TEXT), 640)] + [[0, 0, None], [1, 1, None]]


@dataclass(frozen=True)
class Timing:
    seconds: float
    events: bytes

    def usage(self) -> Any:
        return json.loads(self.events.split(b"data: ")[-2])["usage"]


def request(sampling: str, **more: object) -> bytes:
    messages = [{"role": "system", "content": TEXT}, {"role": "user", "content": "Sum it up."}]
    fields = {"model": "default", "messages": messages, "max_tokens": 2, "stream": True}
    usage = {"stream_options": {"include_usage": True}}
    return json.dumps({**fields, **usage, **SAMPLINGS[sampling], **more}).encode()


async def inside_the_engine(name: str, rounds: int) -> None:
    model, folder = load(name), ModelSource(name, lambda *_: None).fetch_description()
    sizes = Footprint(0, model.config.slot_bytes("auto", "cpu"), model.config.window)
    async with running(model, CacheConfig(sizes.slots(8192), sizes.window)) as engine:
        service = Service(engine, read_vocabulary(folder), name, "token")
        engine.gc.freeze_and_disable()

        async def ask(body: bytes) -> Timing:
            await asyncio.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            async with service.answer(CHAT, "Bearer token", _giving(body)) as reply:
                seconds = time.perf_counter() - began
                assert reply.rest is not None, reply.body
                return Timing(seconds, reply.body + b"".join([each async for each in reply.rest]))

        for sampling in SAMPLINGS:
            body = request(sampling, ace_cache={"namespace": "n", "tenant": "t", "marks": MARKS})
            await ask(body)
            report("inside the engine", sampling, [await ask(body) for _ in range(rounds)])


def through_the_gateway(name: str, rounds: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        RunningFleet(Path(folder), f"--model={name}", "--kv-tokens=8192") as fleet,
    ):
        connection = HTTPConnection(fleet.url.removeprefix("http://").rstrip("/"))

        def ask(body: bytes) -> Timing:
            time.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            connection.request("POST", CHAT, body, {"Authorization": f"Bearer {fleet.key}"})
            reply = connection.getresponse()
            first = reply.readline()
            seconds = time.perf_counter() - began
            assert b'"content"' in first, first
            return Timing(seconds, first + reply.read())

        for sampling in SAMPLINGS:
            ask(body := request(sampling))
            report("through the gateway", sampling, [ask(body) for _ in range(rounds)])
        connection.close()


def report(where: str, sampling: str, timings: list[Timing]) -> None:
    times, usages = [each.seconds * 1000 for each in timings], [each.usage() for each in timings]
    cached = min(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    print(
        f"| {where} | {sampling} | {cached} of {usages[0]['prompt_tokens']} "
        f"| {median(times):.2f} | {quantiles(times, n=10)[-1]:.2f} |"
    )


def _giving(body: bytes) -> Callable[[], asyncio.Future[bytes]]:
    arrived: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
    arrived.set_result(body)
    return lambda: arrived


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=100)
    flags = parser.parse_args()
    print("| Where | Sampling | Cached tokens | P50, ms | P90, ms |\n|---|---|---|---|---|")
    through_the_gateway(flags.model, flags.rounds)
    uvloop.run(inside_the_engine(flags.model, flags.rounds))


if __name__ == "__main__":
    main()
