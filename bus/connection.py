"""A Redis client whose calls always time out, and can always be cancelled."""

import asyncio
import socket
from collections.abc import Iterable
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection, SSLConnection

from bus.tls import read_into_buffers

# TCP keepalive, by which a blocked reader notices that the server's machine has gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}


class _Cancellable(AbstractConnection):
    """redis-py sends under `wait_for`, which in Python 3.11 can swallow a cancellation.

    A loop that missed its cancellation would keep its process from ever stopping.
    """

    async def send_packed_command(
        self, command: bytes | str | Iterable[bytes], check_health: bool = True
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            await super().send_packed_command(command, check_health)
        finally:
            if task.cancelling() > cancellations:
                await self.disconnect(nowait=True)  # or the next call would read this one's reply
                raise asyncio.CancelledError


def _tls_connection_class(model: SSLConnection) -> type[SSLConnection]:
    class TlsConnection(SSLConnection):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            # redis-py would load the system's certificates each time, and stall the event loop.
            self.ssl_context = model.ssl_context

        async def _connect(self) -> None:
            await super()._connect()  # type: ignore[no-untyped-call]
            assert self._writer is not None
            read_into_buffers(self._writer.transport)

    return TlsConnection


def timeouts(redis_url: str) -> dict[str, Any]:
    options: dict[str, Any] = {"socket_connect_timeout": 2, "socket_timeout": 5}
    if not redis_url.startswith("unix://"):
        known = {getattr(socket, key): n for key, n in _KEEPALIVE.items() if hasattr(socket, key)}
        options |= {"socket_keepalive": True, "socket_keepalive_options": known}
    return options


def connect(redis_url: str) -> Redis:
    redis: Redis = Redis.from_url(redis_url, **timeouts(redis_url))
    pool = redis.connection_pool
    bases: tuple[type, ...] = (_Cancellable, pool.connection_class)
    if pool.connection_class is SSLConnection:
        bases = (_Cancellable, _tls_connection_class(SSLConnection(**pool.connection_kwargs)))
    pool.connection_class = type("Connection", bases, {})
    return redis
