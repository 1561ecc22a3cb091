"""How far clients get past a budget on two gateways, while a part of the fleet restarts.

Each request goes to a random gateway, and the engine answers at once.
"""

import argparse
import asyncio
import contextlib
import random
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.rig.canned_engine import MODEL, STREAM_TOKENS, canned_engines
from benchmarks.rig.fleet import Role
from benchmarks.rig.process import Process, until
from benchmarks.rig.running_fleet import clean_environment
from benchmarks.rig.servers import Redis

CLIENTS = 32
OUTAGE_SECONDS = 2.0
_PATIENCE_SECONDS = 240
_PRICE = 1_000_000 / STREAM_TOKENS  # so that a request costs 1
_BODY = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}


@dataclass
class Fleet:
    redis: Redis
    control: Role
    gateways: list[Role]
    http: aiohttp.ClientSession

    async def admin(self, path: str, body: object = None) -> Any:
        """Waits for control, if it is starting."""
        url = f"{self.control.url}/api/v1/{path}"
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    async with self.http.request(
                        "POST" if body else "GET", url, json=body
                    ) as reply:
                        reply.raise_for_status()
                        return await reply.json()
                await asyncio.sleep(0.2)

    async def chat(self, gateway: Role, key: str) -> str:
        """Returns "served", "unreachable", or the code of the error."""
        url, headers = f"{gateway.url}/v1/chat/completions", {"Authorization": f"Bearer {key}"}
        try:
            async with self.http.post(url, json=_BODY, headers=headers) as reply:
                body = await reply.json()
        except aiohttp.ClientError:
            return "unreachable"
        return "served" if reply.ok else str(body["error"]["code"])


def restart(*parts: Process, gently: bool = False) -> None:
    for part in parts:
        if gently:
            part.process_tree()[0].terminate()
            until(lambda: not any(each.running for each in parts), "a stop")
        part.kill()
    time.sleep(OUTAGE_SECONDS)
    for part in parts:
        part.start()


FAULTS: dict[str, Callable[[Fleet], None]] = {
    "None": lambda fleet: None,
    "Redis killed, back empty": lambda fleet: restart(fleet.redis),
    "Control killed": lambda fleet: restart(fleet.control),
    "Redis and control killed": lambda fleet: restart(fleet.redis, fleet.control),
    "Gateway stopped": lambda fleet: restart(fleet.gateways[0], gently=True),
    "Gateway killed": lambda fleet: restart(fleet.gateways[0]),
}


@contextlib.asynccontextmanager
async def running_fleet(folder: Path) -> AsyncIterator[Fleet]:
    async with contextlib.AsyncExitStack() as stack:
        [engine] = await stack.enter_async_context(canned_engines(1))
        redis, token = stack.enter_context(Redis(folder)), secrets.token_hex(16)
        environment = clean_environment() | {
            "REDIS_URL": redis.url,
            "ACE_SECRET_KEY": secrets.token_hex(32),
            "ACE_DATA_DIR": str(folder / "data"),
            "ACE_ADMIN_TOKEN": token,
        }
        control, *gateways = (
            stack.enter_context(Role(name, "127.0.0.1", folder, environment, name.split("-")[0]))
            for name in ("control", "gateway-1", "gateway-2")
        )
        http = aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"})
        fleet = Fleet(redis, control, gateways, await stack.enter_async_context(http))
        await fleet.admin("model_aliases", {"name": MODEL, "output_price": _PRICE})
        rule = {"model_alias": MODEL, "destination": "pool", "endpoint": engine}
        await fleet.admin("routing_rules", rule)
        yield fleet


async def spend(fleet: Fleet, budget: int, fault: str) -> tuple[int, float]:
    """The requests that were served on a new key, and what control then says that it has spent.

    The fault comes once a third of the budget is spent.
    """
    key = await fleet.admin("dev_keys", {"name": fault, "budget": budget})
    served, under_way = 0, asyncio.Event()

    async def client() -> None:
        nonlocal served
        remaining = list(fleet.gateways)
        while remaining:
            gateway = random.choice(remaining)
            outcome = await fleet.chat(gateway, key["key"])
            if outcome == "served":
                served += 1
            elif outcome == "budget_exceeded":
                remaining.remove(gateway)
            else:
                await asyncio.sleep(0.1)
            if 3 * served >= budget or not remaining:
                under_way.set()

    async def break_fleet() -> None:
        await under_way.wait()
        await asyncio.to_thread(FAULTS[fault], fleet)

    async with asyncio.timeout(_PATIENCE_SECONDS):
        await asyncio.gather(break_fleet(), *(client() for _ in range(CLIENTS)))
        await _await_stored(fleet)
    return served, (await fleet.admin(f"dev_keys/{key['id']}"))["spent"]


async def _await_stored(fleet: Fleet) -> None:
    """Until no gateway has a record that control has yet to store."""
    for gateway in fleet.gateways:
        page = ""
        while "\nace_gateway_usage_buffered 0.0" not in page:
            await asyncio.sleep(0.2)
            async with fleet.http.get(f"{gateway.url}/metrics") as reply:
                page = await reply.text()


async def main(budgets: list[int]) -> None:
    print(f"{'Fault':26}{'Budget':>8}{'Past it':>9}{'Not in the log':>16}")
    with tempfile.TemporaryDirectory() as folder:
        async with running_fleet(Path(folder)) as fleet:
            for fault in FAULTS:
                for budget in budgets:
                    served, spent = await spend(fleet, budget, fault)
                    print(
                        f"{fault:26}{budget:8}{served - budget:9}{served - spent:16g}", flush=True
                    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budgets", type=int, nargs="*", default=[10, 1000], help="in requests")
    asyncio.run(main(parser.parse_args().budgets))
