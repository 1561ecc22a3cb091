"""HTTP/1.1 to one engine: httptools' parser over a pool of connections of unlimited size.

A general client costs more CPU than all the rest of a request. This one follows no redirect,
and uses no proxy, cookie or compression.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Iterable
from functools import cache
from typing import cast
from urllib.parse import urlsplit

import httptools

from bus.tls import read_into_buffers
from gateway.tracing import Trace
from gateway.upstream.call import (
    CONNECT_SECONDS,
    Call,
    Transport,
    Unreachable,
    UpstreamError,
    look_up,
)
from gateway.upstream.url import DEFAULT_PORTS, root_path

IDLE_SECONDS = 3.0  # engines close idle connections after 5, and a request must not race that
# Some servers close a connection right after a reply, without saying that they will. For a while
# after one has, a connection is used again only once it has stayed open that long.
EARLY_CLOSE_SECONDS = 0.2
DELAYED_REUSE_SECONDS = 60.0
BUFFER_BYTES = 64 << 10  # past this, a slow reader slows the engine
# A machine that vanishes closes no connection. With these options, the call fails in 25 s.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class HttpTransport(Transport):
    def __init__(
        self,
        url: str,
        configured_url: str,
        credential: str,
        headers: Iterable[tuple[str, str]] = (),
        query: str = "",
    ) -> None:
        parts = urlsplit(url)
        self._host = parts.hostname or ""
        self._port = parts.port or DEFAULT_PORTS[parts.scheme] or 0
        self._tls = _tls_context() if parts.scheme == "https" else None
        self._prefix = root_path(url)
        self._query = f"?{query}" if query else ""
        sent = {"host": urlsplit(configured_url).netloc, "user-agent": "ace-fleet"}
        sent["accept-encoding"] = "identity"
        if credential:
            sent["authorization"] = f"Bearer {credential}"
        sent.update(headers)
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
        self.idle: dict[Connection, float] = {}  # since when, oldest first
        self.finishing: dict[Connection, float] = {}  # released, with their last bytes to come
        self.delay_reuse_until = 0.0

    def call(
        self, path: str, body: bytes | None = None, request_id: str = "", trace: Trace = ()
    ) -> Call:
        start = f"{self._prefix}{path}{self._query} HTTP/1.1\r\n{self._headers}"
        if body is None:
            head = f"GET {start}\r\n"
        else:
            traced = "".join([f"{name}: {value}\r\n" for name, value in trace]) if trace else ""
            named = f"x-request-id: {request_id}\r\n" if request_id else ""
            head = (
                f"POST {start}{traced}{named}content-type: application/json\r\n"
                f"content-length: {len(body)}\r\n\r\n"
            )
        return HttpCall(self, [head.encode(), body or b""])

    def take_idle(self) -> "Connection | None":
        if not self.idle:
            return None
        if not self.delay_reuse_until:
            return self.idle.popitem()[0]
        oldest, since = next(iter(self.idle.items()))
        if time.monotonic() - since < EARLY_CLOSE_SECONDS:
            return None
        del self.idle[oldest]
        return oldest

    async def connect(self) -> "Connection":
        *first, last = await look_up(self._host)
        for address in first:
            with contextlib.suppress(Unreachable):
                return await self._connect_to(address)
        return await self._connect_to(last)

    async def _connect_to(self, address: str) -> "Connection":
        loop, name = asyncio.get_running_loop(), self._host if self._tls else None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await loop.create_connection(
                    lambda: Connection(self),
                    address,
                    self._port,
                    ssl=self._tls,
                    server_hostname=name,
                )
        except TimeoutError:
            raise Unreachable(f"no connection within {CONNECT_SECONDS:.0f} s") from None
        except ConnectionRefusedError:
            raise Unreachable("connection refused", refused=True) from None
        except OSError as error:
            raise Unreachable(str(error.strerror or error)) from None
        if self._tls:
            read_into_buffers(connection.socket)
        return connection

    def close_idle(self) -> None:
        now = time.monotonic()
        if self.delay_reuse_until < now:
            self.delay_reuse_until = 0.0
        self._close_since(now - IDLE_SECONDS)

    async def close(self) -> None:
        self._close_since(time.monotonic())

    def _close_since(self, since: float) -> None:
        for waiting in (self.idle, self.finishing):
            for connection in [each for each, at in waiting.items() if at <= since]:
                del waiting[connection]
                connection.socket.abort()


class HttpCall(Call):
    def __init__(self, pool: HttpTransport, request: list[bytes]) -> None:
        self._pool = pool
        self._request = request
        self._connection: Connection | None = None
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._ended = False
        self._failure: str | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def start(self) -> None:
        connection = self._pool.take_idle() or await self._pool.connect()
        if self._failure or connection.socket.is_closing():
            connection.socket.abort()
            raise UpstreamError(self._failure or "it closed the connection")
        self._connection, connection.call = connection, self
        connection.socket.writelines(self._request)
        self._request = []

    async def read(self) -> bytes:
        while not self._chunks:
            if self._ended:
                return b""
            if self._failure:
                raise UpstreamError(self._failure)
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self._resume()
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)

    def abort(self, cause: str) -> None:
        if self._connection:
            self._connection.socket.abort()
        if not self._ended:
            self.end(cause)

    def release(self) -> None:
        if connection := self._connection:
            self._pool.finishing[connection] = time.monotonic()
            self.end()

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._buffered += len(chunk)
        if self._buffered > BUFFER_BYTES and self._connection:
            self._connection.socket.pause_reading()
        self._wake()

    def end(self, failure: str | None = None) -> None:
        self._resume()
        if self._connection:
            self._connection.call = None
            self._connection = None
        self._failure = self._failure or failure
        self._ended = self._failure is None
        self._wake()

    def _resume(self) -> None:
        connection = self._connection
        if self._buffered > BUFFER_BYTES and connection and not connection.socket.is_closing():
            connection.socket.resume_reading()
        self._buffered = 0

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Connection(asyncio.Protocol):
    """Serves one call at a time. The `on_` methods are the parser's callbacks."""

    socket: asyncio.Transport

    def __init__(self, pool: HttpTransport) -> None:
        self.call: HttpCall | None = None
        self._pool = pool
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._framed = False  # False: only the connection's end marks the reply's

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        raw_socket = transport.get_extra_info("socket")
        raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEPALIVE.items():
            if hasattr(socket, name):  # macOS lacks the first
                raw_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        try:
            if self._parser and (self.call or self in self._pool.finishing):
                self._parser.feed_data(data)
                return
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if self.call:
                self.call.end("its reply is not HTTP")
        self._retire()
        self.socket.abort()

    def eof_received(self) -> None:
        since, now = self._pool.idle.get(self), time.monotonic()
        if since is not None and now - since < EARLY_CLOSE_SECONDS:
            self._pool.delay_reuse_until = now + DELAYED_REUSE_SECONDS
        self._retire()

    def connection_lost(self, error: Exception | None) -> None:
        self._retire()
        self._parser = None  # it refers back to this object
        if call := self.call:
            complete = call.status >= 200 and not self._framed and error is None
            call.end(None if complete else "it closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif name == b"content-type" and self.call:
            self.call.content_type = value
        elif name == b"retry-after" and self.call:
            self.call.retry_after = value

    def on_headers_complete(self) -> None:
        if self.call and self._parser:
            self.call.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self.call:
            self.call.feed(body)

    def on_message_complete(self) -> None:
        if not self._parser or self._parser.get_status_code() < 200:
            return
        self._framed = False
        self._retire()
        if self.call:
            self.call.end()
        # An engine may answer before it has read the request, whose rest would spoil the next.
        if self._parser.should_keep_alive() and not self.socket.get_write_buffer_size():
            self._pool.idle[self] = time.monotonic()
        else:
            self.socket.abort()

    def _retire(self) -> None:
        self._pool.idle.pop(self, None)
        self._pool.finishing.pop(self, None)


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
