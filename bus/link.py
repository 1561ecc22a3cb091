"""A process's connection to the bus: streams and heartbeats over Redis."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Self, TypeVar

from redis.exceptions import RedisError

from bus.codec import Codec, ignored
from bus.connection import connect
from bus.secret import Secret
from bus.topics import COUNTS, TASKS_IGNORED, USAGE_SET_ASIDE, ExpiringValues, Heartbeats, Stream

T = TypeVar("T")

BusError = RedisError

_FIELD = b"m"
_START = b"0-0"
_BLOCK_MS = 2_000
_RETRY_SECONDS = 0.25

log = logging.getLogger(__name__)


class Link:
    """A bus connection. Every call but `follow` raises BusError while Redis is down."""

    def __init__(self, redis_url: str, secret: Secret) -> None:
        self.redis = connect(redis_url)
        self.codec = Codec(secret, ignored)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.redis.aclose()

    def entry(self, stream: Stream[T], messages: Sequence[T]) -> dict[Any, Any]:
        return {_FIELD: self.codec.encode(stream.key, messages)}

    async def publish(self, stream: Stream[T], messages: Sequence[T]) -> bytes:
        """Appends the messages as one entry, and returns its id."""
        entry_id: bytes = await self.redis.xadd(
            stream.key, self.entry(stream, messages), maxlen=stream.max_entries, approximate=False
        )
        return entry_id

    async def publish_each(self, stream: Stream[T], batches: Sequence[Sequence[T]]) -> None:
        """Appends one entry for each batch, in one round trip."""
        await self.publish_to((stream, messages) for messages in batches)

    async def publish_to(self, batches: Iterable[tuple[Stream[T], Sequence[T]]]) -> None:
        """Appends each batch to its own stream, in one round trip."""
        async with self.redis.pipeline(transaction=False) as pipeline:
            for stream, messages in batches:
                pipeline.xadd(stream.key, self.entry(stream, messages), maxlen=stream.max_entries)
                if stream.lifetime_seconds:
                    pipeline.expire(stream.key, stream.lifetime_seconds)
            await pipeline.execute()

    async def length(self, stream: Stream[T]) -> int:
        return int(await self.redis.xlen(stream.key))

    async def latest(self, stream: Stream[T]) -> T | None:
        entries = await self.redis.xrevrange(stream.key, count=1)
        messages = self._decode(stream, entries[0][1]) if entries else []
        return messages[-1] if messages else None

    async def has_entry(self, stream: Stream[T], entry_id: bytes) -> bool:
        return bool(entry_id and await self.redis.xrange(stream.key, entry_id, entry_id))

    async def oldest(
        self, stream: Stream[T], count: int, after: bytes = b""
    ) -> list[tuple[bytes, list[T]]]:
        """The first entries with their ids, for a consumer that deletes what it has stored.

        Stops at an entry in a newer format, which stays until the consumer is upgraded.
        """
        entries = []
        found = await self.redis.xread({stream.key: after or _START}, count=count)
        for entry_id, fields in found[0][1] if found else ():
            messages = self._decode(stream, fields)
            if self.codec.is_too_new(stream.key, fields.get(_FIELD, b"")):
                break
            entries.append((entry_id, messages))
        return entries

    async def delete(self, stream: Stream[T], entry_ids: Sequence[bytes]) -> None:
        await self.redis.xdel(stream.key, *entry_ids)

    async def follow(self, stream: Stream[T], *, replay: bool) -> AsyncIterator[list[T]]:
        """Yields messages for ever, through outages. With `replay`, those still kept come first."""
        async for _, messages in self.follow_entries(stream, _START if replay else None):
            yield messages

    async def follow_entries(
        self, stream: Stream[T], after: bytes | None
    ) -> AsyncIterator[tuple[bytes, list[T]]]:
        """Yields the entries after an id, with theirs. b"" is the start, and None the present."""
        cursor = _START if after == b"" else after
        connected = True
        while True:
            try:
                if cursor is None:
                    cursor = await self._last_id(stream)
                found = await self.redis.xread({stream.key: cursor}, count=100, block=_BLOCK_MS)
                if not found and entry_order(await self._last_id(stream)) < entry_order(cursor):
                    cursor = _START  # the stream began anew, perhaps on a clock that is behind
            except BusError as error:
                if connected:
                    log.warning("Lost Redis while reading %s; retrying: %s", stream.key, error)
                connected = False
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            connected = True
            for entry_id, fields in found[0][1] if found else ():
                cursor = entry_id
                if messages := self._decode(stream, fields):
                    yield entry_id, messages

    async def announce(self, heartbeats: Heartbeats[T], name: str, heartbeat: T) -> bool:
        """Publishes a heartbeat, and returns whether the previous one had not yet expired."""
        raw = self.codec.encode(heartbeats.key, heartbeat)
        async with self.redis.pipeline() as pipeline:
            pipeline.exists(f"{heartbeats.key}:{name}")
            pipeline.set(
                f"{heartbeats.key}:{name}", raw, px=int(heartbeats.lifetime_seconds * 1000)
            )
            pipeline.zadd(heartbeats.key, {name: 0})
            return bool((await pipeline.execute())[0])

    async def withdraw(self, heartbeats: Heartbeats[T], name: str) -> None:
        await self.redis.delete(f"{heartbeats.key}:{name}")

    async def present(self, heartbeats: Heartbeats[T]) -> list[T]:
        """The heartbeats that have not expired, in order of name."""
        names: list[bytes] = await self.redis.zrange(heartbeats.key, 0, -1)
        if not names:
            return []
        raws = await self.redis.mget([heartbeats.key.encode() + b":" + name for name in names])
        if gone := [name for name, raw in zip(names, raws, strict=True) if raw is None]:
            await self.redis.zrem(heartbeats.key, *gone)
        beats: list[T | None] = [
            self.codec.decode(heartbeats.key, raw, heartbeats.schema) for raw in raws if raw
        ]
        return [beat for beat in beats if beat is not None]

    async def set_value(self, values: ExpiringValues[T], name: str, value: T) -> None:
        key = f"{values.key}:{name}"
        await self.redis.set(key, self.codec.encode(key, value), ex=int(values.lifetime_seconds))

    async def get_value(self, values: ExpiringValues[T], name: str) -> T | None:
        key = f"{values.key}:{name}"
        raw = await self.redis.get(key)
        return self.codec.decode(key, raw, values.schema) if raw else None

    async def count(self, name: str) -> None:
        await self.redis.hincrby(COUNTS, name)  # type: ignore[misc]

    async def counts(self) -> dict[str, int]:
        """The shared counters. They reset when Redis restarts."""
        names = [USAGE_SET_ASIDE, TASKS_IGNORED]
        found = await self.redis.hmget(COUNTS, names)  # type: ignore[misc]
        return {name: int(count or 0) for name, count in zip(names, found, strict=True)}

    async def _last_id(self, stream: Stream[T]) -> bytes:
        entries = await self.redis.xrevrange(stream.key, count=1)
        return entries[0][0] if entries else _START

    def _decode(self, stream: Stream[T], fields: dict[bytes, bytes]) -> list[T]:
        schema = list[stream.schema]  # type: ignore[name-defined]
        return self.codec.decode(stream.key, fields.get(_FIELD, b""), schema) or []


def entry_order(entry_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split(b"-")))
