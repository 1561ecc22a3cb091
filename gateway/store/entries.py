"""The store's entries in Redis. `entries.lua` keeps them within their budget."""

from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis

from bus.topics import STORED_RESPONSES


class Entries:
    """Each call raises BusError while Redis is down."""

    def __init__(self, redis: Redis, max_bytes: int, lifetime_seconds: int) -> None:
        self._redis = redis
        self._max_bytes = max_bytes
        self._lifetime = lifetime_seconds
        self._script = redis.register_script((files(__package__) / "entries.lua").read_text())

    async def add(self, values: Mapping[str, bytes]) -> None:
        async with self._redis.pipeline() as transaction:
            for name, value in values.items():
                transaction.set(f"{STORED_RESPONSES}:value:{name}", value, ex=self._lifetime)
            await self._run("add", self._max_bytes, values, transaction)
            await transaction.execute()

    async def get(self, names: Iterable[str], max_bytes: int) -> list[bytes | None] | None:
        """The values, or None if together they pass `max_bytes`. Their lifetimes start anew."""
        values: list[bytes | None] | None = await self._run("get", max_bytes, names)
        return values

    async def delete(self, names: Iterable[str]) -> bool:
        return bool(await self._run("delete", 0, names))

    async def _run(
        self, operation: str, limit: int, names: Iterable[str], client: Redis | None = None
    ) -> Any:
        arguments: list[str | int] = [operation, self._lifetime, limit, *names]
        return await self._script([STORED_RESPONSES], arguments, client)
