"""Call other engines. Whatever goes wrong is a `PeerError`, after which the caller prefills."""

import asyncio
from typing import TypeVar

import aiohttp
import msgspec
import numpy as np

from radix_cache import Prefix
from radix_cache.keys import WIDTH
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.peers.messages import PATH, Handover, Message, Probe, Read
from workers.engine.cache.reuse_limits import MarkDepths
from workers.engine.cache.tiers.storage import Rows

T = TypeVar("T")

PROBE_SECONDS = 2.0
READ_SECONDS = 10.0  # for one piece
HANDOVER_SECONDS = 10.0
MAX_ANSWER_BYTES = 16


class PeerError(Exception):
    pass


class PeerClient:
    def __init__(self, config: CacheConfig) -> None:
        self._identity = config.identity
        self._headers = {"Authorization": f"Bearer {config.peer_token}"}
        self._session: aiohttp.ClientSession | None = None

    async def probe(self, url: str, prefix: Prefix) -> int:
        answer = await self._post(
            url, Probe(*self._prefix_fields(prefix)), MAX_ANSWER_BYTES, PROBE_SECONDS
        )
        return min(_decode(answer, int), len(prefix))

    async def read(self, url: str, prefix: Prefix, name: str, span: range, slot_bytes: int) -> Rows:
        message = Read(*self._prefix_fields(prefix), name, span.start, span.stop)
        size = len(span) * slot_bytes
        rows = await self._post(url, message, size, READ_SECONDS)
        if len(rows) != size:
            raise PeerError(f"it sent {len(rows):,} bytes of {size:,}")
        return np.frombuffer(rows, np.uint8).reshape(len(span), slot_bytes)

    async def hand_over(
        self, url: str, prefix: Prefix, source: str, marks: MarkDepths, idle_seconds: float
    ) -> bool:
        message = Handover(*self._prefix_fields(prefix), source, marks, idle_seconds)
        return _decode(await self._post(url, message, MAX_ANSWER_BYTES, HANDOVER_SECONDS), bool)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _prefix_fields(self, prefix: Prefix) -> tuple[str, str, bytes]:
        return self._identity, prefix.namespace, prefix.packed[: len(prefix) * WIDTH]

    async def _post(self, url: str, message: Message, max_bytes: int, seconds: float) -> bytearray:
        self._session = self._session or aiohttp.ClientSession(headers=self._headers)
        body, answer = msgspec.msgpack.encode(message), bytearray()
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.post(
                    url.rstrip("/") + PATH, data=body, allow_redirects=False
                ) as reply,
            ):
                if reply.status != 200:
                    raise PeerError(
                        f"it answered {reply.status}: {await reply.content.read(300)!r}"
                    )
                async for part in reply.content.iter_any():
                    answer += part
                    if len(answer) > max_bytes:
                        raise PeerError(f"it sent more than {max_bytes:,} bytes")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise PeerError(str(error) or f"it took over {seconds:g} s") from error
        return answer


def _decode(answer: bytearray, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise PeerError(f"its answer cannot be read: {error}") from error
