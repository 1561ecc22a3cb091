"""The planner against real ACE engines whose caches are too small for their traffic.

    python -m benchmarks.console.planner [CASE ...]

Each case sends traffic, plans, deploys the plan's "Enough", and sends the traffic again. Exits
with 1 if the plan's hit rate for the first fleet is over 3 points from what its clients measured,
or the second fleet refuses a request.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from openai import OpenAI

from benchmarks.rig.hub_model import SMALL_MODEL
from benchmarks.rig.process import until
from benchmarks.rig.running_fleet import RunningFleet

MAX_GAP = 0.03
_WORDS = "time year people way day thing world life hand part child eye place work week case"


class Script(NamedTuple):
    """A conversation: its system prompt, and the user's turns. Replies are sent back."""

    system: str
    turns: list[str]
    max_tokens: int


def _prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words))


def agents(rng: random.Random) -> list[Script]:
    """One system prompt, and histories that grow by tool results."""
    system = _prose(rng, 250)
    return [
        Script(system, [_prose(rng, rng.randint(30, 130)) for _ in range(6)], 8) for _ in range(6)
    ]


def chats(rng: random.Random) -> list[Script]:
    """Short questions and longer replies, so most of what is reused is the engine's own text."""
    return [
        Script("", [f"Tell me about the {_prose(rng, 3)}." for _ in range(5)], 40) for _ in range(8)
    ]


def documents(rng: random.Random) -> list[Script]:
    """Questions inside the message that holds their document. Some documents are popular."""
    texts = [_prose(rng, rng.randint(150, 600)) for _ in range(8)]
    asked = rng.choices(texts, [1 / rank for rank in range(1, 9)], k=48)
    return [Script("", [f"{text}\n\n{_prose(rng, 6)}?"], 4) for text in asked]


def mixed(rng: random.Random) -> list[Script]:
    """Prose, digits and greetings, whose tokens for each byte differ fivefold."""
    systems = [_prose(rng, 300), _prose(rng, 200), "".join(rng.choices("0123456789", k=650)), ""]
    weights = [3, 2, 3, 4]
    return [
        Script(system, [f"Hi {rng.randrange(10**6)}"], 4)
        for system in rng.choices(systems, weights, k=60)
    ]


class Case(NamedTuple):
    workload: Callable[[random.Random], list[Script]]
    engines: int
    kv_tokens: int
    at_once: int = 1
    host_kv_tokens: int = 0


CASES = {
    "agents": Case(agents, 1, 2560),
    "agents-at-once": Case(agents, 1, 2560, at_once=3),
    "agents-two-engines": Case(agents, 2, 1536, at_once=3),
    "agents-host-tier": Case(agents, 1, 1280, host_kv_tokens=1536),
    "chats": Case(chats, 1, 1280, at_once=2),
    "documents": Case(documents, 1, 1536),
    "documents-two-engines": Case(documents, 2, 1024, at_once=2),
    "mixed": Case(mixed, 1, 1024),
}


def send(fleet: RunningFleet, case: Case, seed: int) -> tuple[int, float]:
    """Returns the number of requests and their hit rate. A refusal raises."""
    client = OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key, max_retries=0)
    rng = random.Random(seed)
    scripts = case.workload(rng)
    conversations = [_converse(client, script) for script in scripts]
    usages: list[Any] = []
    with ThreadPoolExecutor(case.at_once) as users:
        for _ in scripts[0].turns:
            rng.shuffle(conversations)
            usages += users.map(next, conversations)
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    return len(usages), cached / sum(usage.prompt_tokens for usage in usages)


def _converse(client: OpenAI, script: Script) -> Iterator[Any]:
    messages: list[Any] = [{"role": "system", "content": script.system}] if script.system else []
    for turn in script.turns:
        messages.append({"role": "user", "content": turn})
        reply = client.chat.completions.create(
            model="default", messages=messages, temperature=0, max_tokens=script.max_tokens
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        yield reply.usage


def wait_for_log(fleet: RunningFleet, requests: int) -> None:
    until(lambda: len(fleet.admin("requests?limit=1000")["results"]) >= requests, "the log")


def plan(fleet: RunningFleet, requests: int, **fields: object) -> Any:
    wait_for_log(fleet, requests)
    path = f"plans/{fleet.admin('plans', fields)['id']}"
    until(lambda: fleet.admin(path)["status"] in ("done", "failed"), "the plan")
    return fleet.admin(path)


def deploy(fleet: RunningFleet, engines: int, kv_tokens: int) -> None:
    [deployment] = fleet.admin("deployments")["results"]
    options = deployment["options"] | {"kv_tokens": kv_tokens, "host_kv_tokens": 0}
    change = {"replicas": engines, "options": options}
    fleet.admin(f"deployments/{deployment['id']}", change, "PATCH")
    wait_for_engines(fleet, engines, kv_tokens)


def wait_for_engines(fleet: RunningFleet, engines: int, kv_tokens: int) -> None:
    def serving() -> bool:
        sizes = [each["capacity_tokens"] for each in fleet.admin("cache/tree")["endpoints"]]
        healthy = [each["healthy"] for each in fleet.admin("endpoints")["results"]]
        return sizes == [kv_tokens // 16 * 16] * engines and healthy == [True] * engines

    until(serving, "the new engines")


def measure(case: Case, model: str, seed: int, folder: Path) -> dict[str, Any]:
    sizes = f"--kv-tokens={case.kv_tokens}", f"--host-kv-tokens={case.host_kv_tokens}"
    with RunningFleet(folder, f"--model={model}", f"--engines={case.engines}", *sizes) as fleet:
        requests, measured = send(fleet, case, seed)
        planned = plan(fleet, requests, ttft_limit_seconds=None)
        enough = planned["enough"]
        deploy(fleet, enough["engines"], enough["capacity_tokens"])
        return {
            "requests": requests,
            "measured": measured,
            "planned": planned["today"]["hit_rate"],
            "enough": f"{enough['engines']} x {enough['capacity_tokens']}",
            "enough_planned": enough["hit_rate"],
            "enough_measured": send(fleet, case, seed)[1],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    gaps = []
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            found = measure(CASES[name], options.model, options.seed, Path(folder))
        print(json.dumps({"case": name, **found}), flush=True)
        gaps.append(abs(found["planned"] - found["measured"]))
    sys.exit(max(gaps) > MAX_GAP)


if __name__ == "__main__":
    main()
