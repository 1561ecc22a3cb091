"""Wakes an engine that has a disk tier, and has two models take turns on one device.

Each of the two asks for more than half of the free memory, so they cannot run together. A KV pool
is committed only as it is written, so that memory is not really used.
"""

import argparse
import json
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.rig.process import until
from benchmarks.rig.running_fleet import RunningFleet

SHARE_OF_MEMORY = 0.6
_DOCUMENT = " ".join(f"Clause {number}: the tenant waters plant {number}." for number in range(100))


@dataclass(frozen=True)
class Reply:
    seconds: float
    usage: dict[str, Any] | None  # None: it failed


def ask(fleet: RunningFleet, model: str, text: str) -> Reply:
    """Sends one request, with no retries, which would hide a failure."""
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 4}
    headers = {"Authorization": f"Bearer {fleet.key}"}
    url, began = f"{fleet.url}/v1/chat/completions", time.monotonic()
    try:
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            usage = json.load(reply)["usage"]
    except urllib.error.HTTPError as error:
        print(f"A request failed with {error.code}: {error.read().decode()}")
        usage = None
    return Reply(time.monotonic() - began, usage)


def deploy(fleet: RunningFleet, name: str, model: str, idle_seconds: int, **options: int) -> str:
    """Returns the deployment's path, once it has been ready."""
    body = {"name": name, "model": model, "idle_seconds": idle_seconds, "options": options}
    path = f"deployments/{fleet.admin('deployments', body)['id']}"
    fleet.admin("routing_rules", {"model_alias": name, "destination": name})
    until(lambda: fleet.admin(path)["status"] == "ready", name, 280)
    return path


def count_starts(fleet: RunningFleet, paths: list[str]) -> int:
    lines = (line for path in paths for line in fleet.admin(f"{path}/logs")["lines"])
    return sum("worker] Ready" in line for line in lines)


def wake_with_cache(fleet: RunningFleet, model: str) -> None:
    path = deploy(fleet, "disk", model, 5, kv_tokens=8192, disk_kv_tokens=32768)
    ask(fleet, "disk", f"{_DOCUMENT} Who waters plant 7?")
    until(lambda: fleet.admin(path)["status"] == "asleep", "sleep", 120)
    woken = ask(fleet, "disk", f"{_DOCUMENT} And what does clause 9 say?")
    assert woken.usage
    cached, prompt = (
        woken.usage["prompt_tokens_details"]["cached_tokens"],
        woken.usage["prompt_tokens"],
    )
    print(f"Woken in {woken.seconds:.1f} s, it reused {cached} of {prompt} tokens.")
    fleet.admin(path, {"replicas": 0}, "PATCH")


def take_turns(fleet: RunningFleet, model: str, token_bytes: int, seconds: float) -> None:
    [worker] = fleet.admin("workers")["results"]
    tokens = int(worker["device_details"][0]["free_bytes"] * SHARE_OF_MEMORY / token_bytes)
    paths = [deploy(fleet, name, model, 3600, kv_tokens=tokens) for name in "ab"]

    def keep_asking(name: str, end: float) -> list[Reply]:
        replies = []
        while time.monotonic() < end:
            replies.append(ask(fleet, name, "Hello."))
            time.sleep(0.5)
        return replies

    def one_client() -> list[Reply]:
        return [ask(fleet, name, "Hello.") for name in islice(cycle("ab"), 4)]

    def two_clients() -> list[Reply]:
        with ThreadPoolExecutor() as clients:
            both = clients.map(keep_asking, "ab", [time.monotonic() + seconds] * 2)
            return [reply for replies in both for reply in replies]

    print("| Traffic | Seconds | Requests | Failed | Starts | Median wait | Longest wait |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, traffic in (("One client, in turn", one_client), ("A client each", two_clients)):
        starts, began = count_starts(fleet, paths), time.monotonic()
        replies = traffic()
        waits = [each.seconds for each in replies]
        print(
            f"| {name} | {time.monotonic() - began:.0f} | {len(replies)} "
            f"| {sum(not each.usage for each in replies)} | {count_starts(fleet, paths) - starts} "
            f"| {median(waits):.1f} s | {max(waits):.1f} s |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--token-bytes", type=int, default=23_040, help="of the model's KV")
    parser.add_argument("--seconds", type=float, default=120, help="of traffic from two clients")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RunningFleet(Path(folder), "--no-engine") as running,
    ):
        wake_with_cache(running, options.model)
        take_turns(running, options.model, options.token_bytes, options.seconds)
