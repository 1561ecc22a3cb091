"""Restarts two engines in turn under load, and compares the hit rate with that of a quiet phase.

Each user holds one conversation after another, about a document that no one else has. The restart
is measured from its request until every user has had a turn after its end.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import aiohttp

from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.rig.tiny_model import save_tiny_model

TURNS = 8
DOCUMENT_WORDS = 150
RESTART_SECONDS = 280

_WORDS = ("the", "cache", "keeps", "a", "prefix", "of", "each", "prompt", "in", "its", "tree")


@dataclass
class Phase:
    """The requests that began in a stretch of time."""

    seconds: float = 0.0
    requests: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens


class Load:
    def __init__(self, fleet: RunningFleet, users: int, pause: float) -> None:
        self._fleet = fleet
        self._pause = pause
        self._turns = [0] * users
        self._phase: Phase | None = Phase()  # None: stop

    async def compare(self, quiet_turns: int) -> tuple[Phase, Phase]:
        """A quiet phase, and one with a rolling restart."""
        headers = {"Authorization": f"Bearer {self._fleet.key}"}
        async with (
            aiohttp.ClientSession(self._fleet.url, headers=headers) as http,
            asyncio.TaskGroup() as users,
        ):
            for user in range(len(self._turns)):
                users.create_task(self._converse(http, user))
            await self._await_turns(1)
            quiet = await self._measure(self._await_turns(quiet_turns))
            rolling = await self._measure(self._restart())
            self._phase = None
        return quiet, rolling

    async def _measure(self, work: Awaitable[None]) -> Phase:
        phase = self._phase = Phase()
        began = time.monotonic()
        await work
        phase.seconds = time.monotonic() - began
        return phase

    async def _restart(self) -> None:
        admin = self._fleet.admin
        (deployment,) = (await asyncio.to_thread(admin, "deployments"))["results"]
        await asyncio.to_thread(admin, f"deployments/{deployment['id']}/restart", {})
        went_down: set[str] = set()
        async with asyncio.timeout(RESTART_SECONDS):
            while True:
                (worker,) = (await asyncio.to_thread(admin, "workers"))["results"]
                down = {e["name"] for e in worker["engines"] if e["status"]["state"] != "ready"}
                went_down |= down
                if len(went_down) == len(worker["engines"]) and not down:
                    break
                await asyncio.sleep(0.2)
        await self._await_turns(1)

    async def _await_turns(self, turns: int) -> None:
        """Waits until each user has begun and ended `turns` more turns."""
        goals = [done + turns + 1 for done in self._turns]
        while any(map(int.__lt__, self._turns, goals)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _converse(self, http: aiohttp.ClientSession, user: int) -> None:
        rng = random.Random(user)
        messages: list[dict[str, str]] = []
        # Users are staggered, so that conversations begin at an even rate.
        for turn in count(user):
            if (phase := self._phase) is None:
                return
            if turn % TURNS == 0:
                messages = []
            words = rng.choices(_WORDS, k=10 if messages else DOCUMENT_WORDS)
            messages.append({"role": "user", "content": f"{user}.{turn}: {' '.join(words)}"})
            messages.append({"role": "assistant", "content": await _ask(http, messages, phase)})
            self._turns[user] += 1
            await asyncio.sleep(self._pause * rng.uniform(0.5, 1.5))


async def _ask(http: aiohttp.ClientSession, messages: list[dict[str, str]], phase: Phase) -> str:
    """Sends one request, with no retries, which would hide a failure."""
    body = {"model": "default", "messages": messages, "max_tokens": 8, "temperature": 0}
    phase.requests += 1
    async with http.post("/v1/chat/completions", json=body) as response:
        reply = await response.json()
    if response.status != 200:
        phase.failed += 1
        print(f"A request failed with {response.status}: {reply}")
        return ""
    phase.prompt_tokens += reply["usage"]["prompt_tokens"]
    phase.cached_tokens += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"] or ""


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = options.model or save_tiny_model(folder / "model")
        with RunningFleet(folder, f"--model={model}", "--engines=2", "--kv-tokens=32768") as fleet:
            quiet, rolling = asyncio.run(Load(fleet, options.users, options.pause).compare(TURNS))
    print("| | Seconds | Requests | Failed | Hit rate | Of the quiet rate |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, phase in (("Quiet", quiet), ("Rolling restart", rolling)):
        print(
            f"| {name} | {phase.seconds:.0f} | {phase.requests} | {phase.failed} "
            f"| {phase.hit_rate:.1%} | {phase.hit_rate / quiet.hit_rate:.0%} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder; without one, a tiny random model")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--pause", type=float, default=2.0, help="mean seconds between turns")
    main(parser.parse_args())
