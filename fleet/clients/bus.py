"""The bus, as views and tasks reach it: one short blocking call at a time."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TypeVar

from django.conf import settings

from bus.link import BusError, Link
from bus.secret import Secret

T = TypeVar("T")

_TIMEOUT_SECONDS = 3

_opening = threading.Lock()


def fleet_secret() -> Secret:
    return Secret(settings.SECRET_KEY)


def open_link() -> Link:
    if not settings.REDIS_URL:
        raise BusError("REDIS_URL is not set.")
    return Link(settings.REDIS_URL, fleet_secret())


def on_bus(call: Callable[[Link], Awaitable[T]]) -> T:
    """Runs on an event loop of its own, so that it takes no turn from the gateway's."""
    with _opening:
        loop, link = _loop(), _link(settings.REDIS_URL, settings.SECRET_KEY)

    async def run() -> T:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await call(link)
        except TimeoutError:
            raise BusError(f"Redis did not answer within {_TIMEOUT_SECONDS} s.") from None

    return asyncio.run_coroutine_threadsafe(run(), loop).result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bus", daemon=True).start()
    return loop


@cache
def _link(*settings_used: str) -> Link:
    """Kept open: a TLS connection costs more CPU than a hundred calls on it."""
    return open_link()
