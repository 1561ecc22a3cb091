"""Reads request bodies, within limits on their size, their time, and their sum in memory."""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gateway.asgi import Message, Receive
from gateway.errors import ApiError, BadRequest, ClientGone

T = TypeVar("T")

MAX_BODY_BYTES = 32 << 20
MAX_BUFFERED_BYTES = 256 << 20  # all uploads under way; one key may have half
SMALL_BODY_BYTES = 256 << 10  # a body this small is never refused because of other uploads
QUICK_BODY_BYTES = 1 << 20  # parsing more would hold up the streams that share the loop
UPLOAD_SECONDS = 120.0

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_GZIP_MEMBERS = 64


class Uploads:
    def __init__(self) -> None:
        self._buffered = 0
        self._by_key: Counter[int] = Counter()
        self._began: dict[asyncio.Task[Any], float] = {}  # the readers, oldest first
        self._parser = ThreadPoolExecutor(1, "parser")

    async def read(self, receive: Receive, headers: dict[bytes, bytes], key: int) -> bytes:
        """The body as it was sent, which may be compressed."""
        declared = headers.get(b"content-length", b"0")
        if len(declared) > 18 or (declared.isdigit() and int(declared) > MAX_BODY_BYTES):
            raise _too_large()
        reader = asyncio.current_task()
        assert reader
        self._began[reader] = time.monotonic()
        try:
            message = await receive()
            if message.get("more_body"):
                body = await self._gather(receive, message, key)
            else:
                body = _body_of(message)
        except asyncio.CancelledError:
            if reader in self._began or reader.uncancel():
                raise
            cause = f"The body did not arrive within {UPLOAD_SECONDS:.0f} s. Send it again."
            raise ApiError(408, "upload_timeout", cause) from None
        finally:
            self._began.pop(reader, None)
        if len(body) > MAX_BODY_BYTES:
            raise _too_large()
        return body

    async def parse_in_thread(self, parse: Callable[[bytes], T], body: bytes, key: int) -> T:
        """A body that waits for the thread still counts as an upload under way."""
        self._count(len(body), key)
        try:
            self._check_room(len(body), key)
            return await asyncio.get_running_loop().run_in_executor(self._parser, parse, body)
        finally:
            self._count(-len(body), key)

    def expire(self) -> None:
        """Ends the uploads that are overdue. Call it periodically: a timer each costs more."""
        overdue = time.monotonic() - UPLOAD_SECONDS
        for reader in [reader for reader, began in self._began.items() if began <= overdue]:
            del self._began[reader]
            reader.cancel()

    async def _gather(self, receive: Receive, message: Message, key: int) -> bytes:
        body = bytearray()
        try:
            while True:
                body += (chunk := _body_of(message))
                self._count(len(chunk), key)
                if len(body) > SMALL_BODY_BYTES:
                    self._check_room(len(body), key)
                if not message.get("more_body"):
                    return bytes(body)
                message = await receive()
        finally:
            self._count(-len(body), key)

    def _count(self, size: int, key: int) -> None:
        self._buffered += size
        self._by_key[key] += size

    def _check_room(self, size: int, key: int) -> None:
        if size > MAX_BODY_BYTES:
            raise _too_large()
        if max(self._buffered, 2 * self._by_key[key]) > MAX_BUFFERED_BYTES:
            cause = "Too many large bodies are being uploaded at once. Try again soon."
            raise ApiError(429, "too_many_uploads", cause, retry_after=1)


def _body_of(message: Message) -> bytes:
    if message["type"] == "http.disconnect":
        raise ClientGone
    body: bytes = message.get("body", b"")
    return body


def decompress(body: bytes, encoding: bytes, limit: int = MAX_BODY_BYTES) -> bytes | None:
    """None if the body is longer than a `limit` that is below the usual one."""
    encoding = encoding.strip().lower()
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        cause = "This Content-Encoding is not supported. Use gzip, deflate or none."
        raise ApiError(415, "unsupported_encoding", cause)
    plain = b""
    for _ in range(_MAX_GZIP_MEMBERS):
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            plain += inflater.decompress(body, limit + 1 - len(plain))
        except zlib.error as error:
            raise BadRequest(f"The body is not valid {encoding.decode()}: {error}.") from None
        if len(plain) > MAX_BODY_BYTES:
            raise _too_large()
        if len(plain) > limit:
            return None
        if not inflater.eof:
            raise BadRequest(f"The {encoding.decode()} body is cut short.")
        if not (body := inflater.unused_data):
            return plain
    raise BadRequest(f"The body has more than {_MAX_GZIP_MEMBERS} gzip members. Compress it whole.")


def _too_large() -> ApiError:
    cause = f"The body is larger than {MAX_BODY_BYTES >> 20} MB, once decompressed. Send less."
    return ApiError(413, "request_too_large", cause)
