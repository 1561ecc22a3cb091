"""Sends requests at a high rate, and adds external engines that cost almost no CPU."""

import asyncio
import json
import random
import threading
import time
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

import aiohttp
import uvloop

from benchmarks.rig.canned_engine import canned_engines
from benchmarks.rig.fleet import Fleet, Role
from benchmarks.rig.process import until
from bus.topics import GATEWAYS

T = TypeVar("T")

_CLIENTS = 16
_ROLES = ("user", "assistant")
_SYSTEM = {"role": "system", "content": "You answer briefly, from what you were told. " * 22}


class ExternalEngines:
    """A `with` block adds a destination of `endpoints` engines, under an alias of the same name."""

    def __init__(self, fleet: Fleet, name: str, endpoints: int) -> None:
        self._name = name
        self._fleet = fleet
        self._endpoints = endpoints
        self._engines = AsyncExitStack()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        urls = self._run(self._engines.enter_async_context(canned_engines(self._endpoints)))
        name = self._name
        destination = self._fleet.admin("destinations", {"name": name, "endpoints": urls})
        rule = self._fleet.admin("routing_rules", {"model_alias": name, "destination": name})
        self._added = [f"routing_rules/{rule['id']}", f"destinations/{destination['id']}"]
        until(self._is_served, f"the gateways to take {self._name}")
        return self

    def __exit__(self, *error: object) -> None:
        for path in self._added:
            self._fleet.admin(path, method="DELETE")
        self._run(self._engines.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _is_served(self) -> bool:
        gateways = self._fleet.on_bus(lambda link: link.present(GATEWAYS))
        checks = [each for gateway in gateways for each in gateway.endpoints]
        probed = [each for each in checks if each.destination == self._name and each.models]
        replicas = len(self._fleet.gateways)
        listed = self._fleet.accepting(self._fleet.key, self._name) == replicas
        return listed and len(probed) == self._endpoints * replicas


def send_new_prompts(
    gateways: Sequence[Role],
    key: str,
    alias: str,
    requests: int,
    per_second: float,
    messages: int = 3,
    characters: int = 900,
) -> list[str]:
    """A shared system prompt of 1 KB, then `characters` in messages that no other request has.

    The gateways take turns. A fleet that cannot keep up lowers the rate. Returns the failures.
    """
    numbers, began = iter(range(requests)), time.monotonic()
    size = characters // messages // 2  # in bytes, which hex doubles
    failures = []

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            await asyncio.sleep(began + number / per_second - time.monotonic())
            turns = [
                {"role": _ROLES[turn % 2], "content": random.randbytes(size).hex()}
                for turn in range(messages)
            ]
            body = json.dumps({"model": alias, "messages": [_SYSTEM, *turns], "max_tokens": 1})
            gateway = gateways[number % len(gateways)]
            try:
                async with session.post(f"{gateway.url}/v1/chat/completions", data=body) as reply:
                    await reply.read()
                reply.raise_for_status()
            except aiohttp.ClientError as error:
                failures.append(f"{alias}: {error}")

    async def clients() -> None:
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
            await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))

    uvloop.run(clients())
    return failures
