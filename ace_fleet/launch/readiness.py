"""Follows a starting fleet: shows its engines' progress, and returns once it can serve."""

import asyncio
import sys
from contextlib import suppress

import aiohttp
import click

from bus.link import BusError, Link
from bus.presence import HostedEngine
from bus.topics import WORKERS

_POLL_SECONDS = 0.1
_BAR_CELLS = 20


class StartupProgress:
    """Redraws a download in place on a terminal. Elsewhere, prints a line for each tenth."""

    def __init__(self) -> None:
        self._terminal = sys.stdout.isatty()
        self._shown: set[tuple[object, ...]] = set()

    def show(self, engine: HostedEngine) -> None:
        status = engine.status
        if status.state == "downloading":
            done = status.progress or 0.0
            bar = "#" * round(done * _BAR_CELLS)
            line = f"Downloading [{bar:<{_BAR_CELLS}}] {done:4.0%} {status.detail}"
            if self._terminal:
                click.echo(f"\r\033[K{line}", nl=False)
            else:
                self._once(line, "downloading", int(done * 10))
        elif status.state == "loading":
            self._once(f"Loading {engine.model}", "loading")
        elif status.state == "ready":
            size = f"{status.capacity_tokens:,} tokens of KV cache"
            self._once(f"Engine {engine.name}: {size}; {status.detail}", engine.name)

    def end_line(self) -> None:
        if self._terminal:
            click.echo("\r\033[K", nl=False)

    def _once(self, line: str, *key: object) -> None:
        if key not in self._shown:
            self._shown.add(key)
            self.end_line()
            click.echo(line)


async def wait_for_engines(link: Link, worker: str, deployment: str, count: int) -> None:
    progress = StartupProgress()
    while True:
        engines = await _engines(link, worker, deployment)
        for engine in engines:
            if engine.status.state == "failed":
                progress.end_line()
                raise click.ClickException(engine.status.detail)
            progress.show(engine)
        if sum(engine.status.state in ("ready", "asleep") for engine in engines) == count:
            return
        await asyncio.sleep(_POLL_SECONDS)


async def wait_until_ready(url: str) -> None:
    async with aiohttp.ClientSession(url, headers={"Host": "localhost"}) as session:
        while True:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with session.get("/readyz") as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(_POLL_SECONDS / 5)


async def wait_for_redis(link: Link, seconds: float) -> None:
    deadline = asyncio.get_running_loop().time() + seconds
    while True:
        try:
            await link.redis.ping()
            return
        except BusError as error:
            if asyncio.get_running_loop().time() > deadline:
                raise click.ClickException(
                    f"Redis does not answer: {error} Check REDIS_URL, or unset it to get a "
                    "private Redis."
                ) from None
            await asyncio.sleep(_POLL_SECONDS / 5)


async def _engines(link: Link, worker: str, deployment: str) -> list[HostedEngine]:
    try:
        workers = await link.present(WORKERS)
    except BusError:
        return []
    mine = (engine for each in workers if each.name == worker for engine in each.engines)
    return [engine for engine in mine if engine.deployment == deployment]
