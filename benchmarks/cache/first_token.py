"""Time to first token through the gateway, with both skills on against both off.

Each round sends a new 2,000-token conversation to fill the cache, then its next turn, 30 tokens
longer, once under each key. The two keys take turns at going first.
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

from benchmarks.rig.hub_model import SMALL_MODEL
from benchmarks.rig.running_fleet import RunningFleet

# Each is one token for SmolLM2. The table shows the counts that the engine reported.
WORDS = "time year people way day man thing world life hand part child eye place work week"


@dataclass(frozen=True)
class Timing:
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    reply: str


def ask(client: OpenAI, messages: list[ChatCompletionMessageParam]) -> Timing:
    began = time.perf_counter()
    stream = client.chat.completions.create(
        model="default",
        messages=messages,
        max_tokens=2,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    arrivals = [(time.perf_counter(), chunk) for chunk in stream]
    pieces = [
        (at, text) for at, each in arrivals for c in each.choices if (text := c.delta.content)
    ]
    usage = arrivals[-1][1].usage
    assert usage is not None
    assert usage.prompt_tokens_details is not None
    return Timing(
        seconds=pieces[0][0] - began,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens or 0,
        reply="".join(text for _, text in pieces),
    )


def measure(fleet: RunningFleet, rounds: int) -> dict[str, list[Timing]]:
    off = fleet.new_key("off", prefix_kv_cache=False, radix_cache_attention=False)
    clients = {
        "both off": OpenAI(base_url=f"{fleet.url}/v1", api_key=off),
        "both on": OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key),
    }
    timings: dict[str, list[Timing]] = {name: [] for name in clients}
    for seed in range(rounds):
        words = random.Random(seed).choices(WORDS.split(), k=2_000)
        messages: list[ChatCompletionMessageParam] = [
            {"role": "system", "content": " ".join(words[:1_977])},
            {"role": "user", "content": "Which word comes up most often?"},
        ]
        messages.append({"role": "assistant", "content": ask(clients["both on"], messages).reply})
        messages.append({"role": "user", "content": " ".join(words[-18:])})
        for name in sorted(clients, reverse=seed % 2 == 1):
            timings[name].append(ask(clients[name], messages))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RunningFleet(Path(folder), f"--model={flags.model}", f"--dtype={flags.dtype}") as fleet,
    ):
        timings = measure(fleet, flags.rounds)

    print("| Skills | Cached tokens | New tokens | Median, ms | Range, ms |\n|---|---|---|---|---|")
    medians = {}
    for name, runs in timings.items():
        times = sorted(run.seconds * 1000 for run in runs)
        medians[name] = statistics.median(times)
        cached, new = runs[0].cached_tokens, runs[0].prompt_tokens - runs[0].cached_tokens
        print(
            f"| {name} | {cached} | {new} | {medians[name]:.1f} | {times[0]:.0f}-{times[-1]:.0f} |"
        )
    print(f"\n{medians['both off'] / medians['both on']:.1f} times lower with both skills on")


if __name__ == "__main__":
    main()
