"""Encrypts each stored value under a token that only the client keeps.

A value's name in Redis and its key are both derived from the token and the tenant's salt. So
neither Redis nor the fleet's secret opens a value, and no other tenant can name it.
"""

import asyncio
import contextlib
import hmac
import logging
import os
from collections.abc import Collection

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from bus.link import BusError, Link
from bus.secret import Secret
from gateway.errors import ApiError
from gateway.store.entries import Entries

MAX_UNWRITTEN_BYTES = 64 << 20  # that a gateway keeps while Redis is slow or down
MAX_CONCURRENT_READS = 8
RETRY_SECONDS = 0.25
# A reply does not wait for its write, so a reader on another gateway may come first. It looks
# after each of these pauses.
_PAUSES = (0.0, 0.005, 0.01, 0.025, 0.06, 0.15, 0.25, 0.5)
_NONCE_BYTES = 12

log = logging.getLogger(__name__)


class Store:
    """One gateway's access to the values of all tenants. It writes in the background."""

    def __init__(self, link: Link, secret: Secret, max_bytes: int, lifetime_seconds: int) -> None:
        self.max_bytes = max_bytes
        self._secret = secret
        self._entries = Entries(link.redis, max_bytes, lifetime_seconds)
        self._unwritten: dict[str, bytes] = {}
        self._unwritten_bytes = 0
        self._writer: asyncio.Task[None] | None = None
        self._reads = asyncio.Semaphore(MAX_CONCURRENT_READS)

    def of(self, tenant: str) -> "TenantStore":
        return TenantStore(self, self._secret, tenant)

    async def close(self, seconds: float) -> None:
        """Gives the last writes this long."""
        if self._writer:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._writer, seconds)

    def write(self, name: str, value: bytes) -> None:
        if self._unwritten_bytes + len(value) > MAX_UNWRITTEN_BYTES:
            log.warning("A response was not stored, because Redis is slow or away.")
            return
        self._unwritten[name] = value
        self._unwritten_bytes += len(value)
        self._writer = self._writer or asyncio.create_task(self._write_all())

    async def read(self, names: Collection[str], max_bytes: int) -> dict[str, bytes]:
        """The values that exist. Raises ApiError."""
        found = {name: self._unwritten[name] for name in names if name in self._unwritten}
        for pause in _PAUSES:
            missing = [name for name in names if name not in found]
            if not missing:
                break
            await asyncio.sleep(pause)
            found |= await self._get(missing, max_bytes - sum(map(len, found.values())))
        return found

    async def delete(self, names: Collection[str]) -> bool:
        """Whether there was such a value. Raises ApiError."""
        try:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                is_written = self._unwritten.keys().isdisjoint(names)
                if is_written and await self._entries.delete(names):
                    return True
        except BusError:
            raise _unavailable() from None
        if not is_written:
            raise _unavailable()
        return False

    async def _get(self, names: list[str], max_bytes: int) -> dict[str, bytes]:
        try:
            async with self._reads:
                values = await self._entries.get(names, max_bytes)
        except BusError:
            raise _unavailable() from None
        if values is None:
            cause = "The stored responses that this request refers to are too large. Send fewer."
            raise ApiError(413, "request_too_large", cause)
        return {name: value for name, value in zip(names, values, strict=True) if value}

    async def _write_all(self) -> None:
        while self._unwritten:
            batch = dict(self._unwritten)
            try:
                await self._entries.add(batch)
            except BusError:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            for name in batch:
                self._unwritten_bytes -= len(self._unwritten.pop(name))
        self._writer = None


class TenantStore(Struct, frozen=True):
    """One tenant's values. A token may have one value of each kind."""

    store: Store
    secret: Secret
    tenant: str

    @property
    def max_value_bytes(self) -> int:
        """A larger value would push out too many others. It is 0 if storing is off."""
        return self.store.max_bytes // 8

    def put(self, kind: str, token: str, value: bytes) -> None:
        ((name, key),) = self._keys(kind, [token])
        nonce = os.urandom(_NONCE_BYTES)
        self.store.write(name, nonce + AESGCM(key).encrypt(nonce, value, None))

    async def get(self, kind: str, tokens: Collection[str], max_bytes: int) -> dict[str, bytes]:
        """The values that exist, by token. Raises ApiError."""
        keys = self._keys(kind, tokens)
        found = await self.store.read([name for name, _ in keys], max_bytes)
        values = {}
        for token, (name, key) in zip(tokens, keys, strict=True):
            if len(sealed := memoryview(found.pop(name, b""))) > _NONCE_BYTES:
                with contextlib.suppress(InvalidTag):  # a value that was tampered with is missing
                    nonce, ciphertext = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
                    values[token] = AESGCM(key).decrypt(nonce, ciphertext, None)
        return values

    async def delete(self, kinds: Collection[str], token: str) -> bool:
        return await self.store.delete([self._keys(kind, [token])[0][0] for kind in kinds])

    def _keys(self, kind: str, tokens: Collection[str]) -> list[tuple[str, bytes]]:
        """Each token's name and key. A tenant's values of one kind form a group for eviction."""
        salt = self.secret.derive(f"store:{kind}:{self.tenant}")
        group = hmac.digest(salt, b"", "sha256")[:8].hex()
        digests = (hmac.digest(salt, token.encode(), "sha512") for token in tokens)
        return [(f"{group}:{digest[:16].hex()}", digest[32:]) for digest in digests]


def _unavailable() -> ApiError:
    message = "Redis is away, so stored responses cannot be reached. Try again soon."
    return ApiError(503, "not_ready", message, retry_after=1)
