"""Blocking access to the bus, for views and tasks."""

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


def on_bus(call: Callable[[Link], Awaitable[T]], seconds: float = _TIMEOUT_SECONDS) -> T:
    """Runs a bus call on a separate event loop, so that it does not delay the gateway's."""
    with _opening:
        loop, link = _loop(), _link(settings.REDIS_URL, settings.SECRET_KEY)

    async def run() -> T:
        try:
            async with asyncio.timeout(seconds):
                return await call(link)
        except TimeoutError:
            raise BusError(f"Redis did not answer within {seconds:g} s.") from None

    return asyncio.run_coroutine_threadsafe(run(), loop).result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bus", daemon=True).start()
    return loop


@cache
def _link(*settings_used: str) -> Link:
    """The cached connection. A TLS handshake costs more CPU than a hundred calls."""
    return open_link()
