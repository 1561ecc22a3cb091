"""A Redis client whose calls can always be cancelled."""

import asyncio
from collections.abc import Iterable

from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection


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


def connect(redis_url: str) -> Redis:
    redis: Redis = Redis.from_url(redis_url, socket_connect_timeout=2, socket_timeout=5)
    pool = redis.connection_pool
    pool.connection_class = type("Connection", (_Cancellable, pool.connection_class), {})
    return redis
