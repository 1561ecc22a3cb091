"""Starts the routers that the gateway benchmarks compare, each in processes of its own."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from msgspec import structs

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.rig.canned_engine import MODEL
from benchmarks.rig.process import free_port
from bus.catalog import Catalog, Destination, DevKey, Prices, Rule, Tenant
from bus.link import Link
from bus.money import NANOS
from bus.secret import Secret, credential_digest
from bus.spending import StoredSpending, day_of
from bus.topics import CATALOG, STORED_SPENDING
from gateway.upstream import Transport, UpstreamError, transport_for
from tests.parts import RedisServer

KEY = f"sk-{secrets.token_hex(16)}"
SECRET_KEY = secrets.token_hex(32)
KEYS_A_TENANT = 100
CHAT = "/v1/chat/completions"


@dataclass
class Router:
    """One replica, with a client for it that is light enough not to crowd the cores."""

    process: psutil.Process
    client: Transport
    url: str = ""
    keys: Sequence[str] = ()  # each request takes one of these at random, in a header after KEY's

    def cpu_seconds(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    async def post(self, body: bytes) -> tuple[int, bytes]:
        key = (("authorization", f"Bearer {random.choice(self.keys)}"),) if self.keys else ()
        call = self.client.call(CHAT, body, "benchmark", key)
        await call.start()
        reply = await call.read_rest()
        return call.status, reply


@dataclass
class Fleet:
    """ACE gateways, and the catalog that they follow."""

    routers: list[Router]
    link: Link
    catalog: Catalog

    async def drain(self, *urls: str) -> None:
        await self.link.publish(CATALOG, [structs.replace(self.catalog, draining=urls)])


def add_peer_arguments(parser: argparse.ArgumentParser, *peers: str) -> None:
    for peer in peers:
        parser.add_argument(f"--{peer}", type=Path, metavar="VENV", help=f"a venv that has {peer}")


def chat_body(messages: Sequence[object], **fields: object) -> bytes:
    return json.dumps({"model": MODEL, "messages": messages, **fields}).encode()


@contextlib.asynccontextmanager
async def ace(
    engines: Sequence[str],
    replicas: int = 1,
    engine: str = "auto",
    checkout: Path = Path(),
    keys: int = 0,
) -> AsyncIterator[Fleet]:
    """Each key has every limit set, too high to be met, so that all metering runs.

    With `keys`, requests are spread over that many, and they and their tenants have budgets.
    """
    credentials = [f"{KEY}-{number}" for number in range(keys)]
    limits: dict[str, Any] = {"rpm": 10**9, "tpm": 10**12, "budget": 10**18 if keys else None}
    names = [f"team-{number}" for number in range(keys // KEYS_A_TENANT)] or ["default"]
    catalog = Catalog(
        keys=tuple(
            DevKey(
                id=number,
                name="benchmark",
                digest=credential_digest(credential),
                tenant=names[number % len(names)],
                max_concurrent=10**6,
                **limits,
            )
            for number, credential in enumerate([KEY, *credentials], 1)
        ),
        tenants=tuple(
            Tenant(id=-number, name=name, namespace=name, **limits if keys else {})
            for number, name in enumerate(names, 1)
        ),
        prices={MODEL: Prices(NANOS, NANOS // 10, 5 * NANOS)} if keys else {},
        rules=(Rule(id=1, model_alias=MODEL, destination="pool"),),
        destinations=(Destination(name="pool", endpoints=tuple(engines), engine=engine),),
    )
    async with contextlib.AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer(find_redis_server()))
        link = await stack.enter_async_context(Link(redis.url, Secret(SECRET_KEY)))
        await link.publish(CATALOG, [catalog])
        await link.publish(STORED_SPENDING, [StoredSpending(day_of(time.time()) - 1)])
        environment = {"REDIS_URL": redis.url, "ACE_SECRET_KEY": SECRET_KEY}
        environment["PYTHONPATH"] = str(checkout)
        routers = [await stack.enter_async_context(gateway(environment)) for _ in range(replicas)]
        for router in routers:
            router.keys = credentials
        yield Fleet(routers, link, catalog)


def gateway(
    environment: dict[str, str], page: str = "/v1/models"
) -> contextlib.AbstractAsyncContextManager[Router]:
    return _router([sys.executable, "-P", "-m", "ace_fleet", "gateway"], environment, page)


@contextlib.asynccontextmanager
async def sglang_router(venv: Path, engines: Sequence[str]) -> AsyncIterator[Router]:
    command = [str(venv / "bin/python"), "-m", "sglang_router.launch_router"]
    command += ["--policy", "cache_aware", "--log-level", "error", "--worker-urls", *engines]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--worker-startup-check-interval", "1"]
    async with _router(command, {"HF_HUB_OFFLINE": "1"}, "/workers", len(engines)) as router:
        yield router


@contextlib.asynccontextmanager
async def litellm(venv: Path, engines: Sequence[str]) -> AsyncIterator[Router]:
    deployments = [
        {"model": f"openai/{MODEL}", "api_base": f"{url}/v1", "api_key": "none"} for url in engines
    ]
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": each} for each in deployments],
        "general_settings": {"master_key": KEY},
        "litellm_settings": {"telemetry": False},
    }
    environment = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOG": "ERROR",
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(config, file)
        file.flush()
        command = [str(venv / "bin/litellm"), "--config", file.name, "--telemetry", "False"]
        async with _router(command, environment) as router:
            yield router


@contextlib.contextmanager
def running(
    command: Sequence[str], environment: dict[str, str], output: int = subprocess.DEVNULL
) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(command, env=os.environ | environment, stdout=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.asynccontextmanager
async def _router(
    command: list[str], environment: dict[str, str], page: str = "/v1/models", workers: int = 0
) -> AsyncIterator[Router]:
    """Ready once `page` answers, and names this many healthy workers."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running([*command, "--host", "127.0.0.1", "--port", str(port)], environment) as process:
        router = Router(psutil.Process(process.pid), transport_for(url, url, KEY), url)
        while not await _ready(router.client, page, workers):
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} ended with status {process.returncode}.")
            await asyncio.sleep(0.1)
        yield router
        await router.client.close()


async def _ready(client: Transport, page: str, workers: int) -> bool:
    call = client.call(page)
    try:
        await call.start()
        body = await call.read_rest()
    except UpstreamError:
        return False
    return call.status == 200 and body.count(b'"is_healthy":true') >= workers
