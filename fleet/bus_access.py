"""The bus, as views and tasks reach it: one short blocking call at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from django.conf import settings

from bus.link import BusError, Link
from bus.secret import Secret

T = TypeVar("T")

_PATIENCE_SECONDS = 3


def fleet_secret() -> Secret:
    return Secret(settings.SECRET_KEY)


def open_link() -> Link:
    if not settings.REDIS_URL:
        raise BusError("REDIS_URL is not set.")
    return Link(settings.REDIS_URL, fleet_secret())


def on_bus(call: Callable[[Link], Awaitable[T]]) -> T:
    """Runs on an event loop of its own, so that it takes no turn from the gateway's."""

    async def run() -> T:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS), open_link() as link:
                return await call(link)
        except TimeoutError:
            raise BusError(f"Redis did not answer within {_PATIENCE_SECONDS} s.") from None

    return asyncio.run(run())
