"""HTTP/1.1 for a gateway of its own, as a protocol that uvicorn runs in place of its usual one.

It gives the application only what the gateway reads, needs no timer for each request, and
sends a reply's head and body in one write.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, cast
from urllib.parse import unquote

import httptools

from gateway.asgi import Receive, Scope, Send
from gateway.downstream.heads import MAX_HEAD_BYTES, head_without_upgrade, refusal
from gateway.downstream.request import Request

log = logging.getLogger(__name__)


class ClientConnection(asyncio.Protocol):
    """Answers one request at a time. The `on_` methods are the parser's callbacks."""

    socket: asyncio.Transport

    def __init__(self, config: Any, server_state: Any, **_: object) -> None:
        self.writable: asyncio.Event | None = None  # there while the client is behind
        self._app: Callable[[Scope, Receive, Send], Awaitable[None]] = config.loaded_app
        self._idle_seconds: float = config.timeout_keep_alive
        self._server = server_state
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._arriving: Request | None = None  # its body is not all here yet
        self._unanswered: deque[Request] = deque()
        self._was_used = True
        self._half_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        self._close_if_idle()

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        self.resume_writing()
        # The requests and the parser refer back to this object.
        while self._unanswered:
            self._unanswered.popleft().end()
        self._arriving = None
        del self._parser

    def data_received(self, data: bytes) -> None:
        if self._half_closed:
            return
        self._head_bytes += 0 if self._arriving else len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(400)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431)

    def pause_writing(self) -> None:
        self.writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self.writable:
            self.writable.set()
        self.writable = None

    def shutdown(self) -> None:
        """uvicorn calls this when it begins to stop."""
        if self._unanswered:
            self._unanswered[0].keep_alive = False
        else:
            self.socket.close()

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade() or self.socket.is_closing():
            return
        path = unquote(self._target.partition(b"?")[0].decode("latin-1"))
        method, headers = parser.get_method().decode(), self._headers
        scope = {"type": "http", "method": method, "path": path, "headers": headers}
        self._target, self._headers, self._head_bytes = b"", [], 0
        modern = parser.get_http_version() == "1.1"
        self._arriving = Request(self, scope, modern, modern and parser.should_keep_alive())
        self._unanswered.append(self._arriving)
        if len(self._unanswered) == 1:
            self._begin()
        else:
            self.socket.pause_reading()

    def on_body(self, body: bytes) -> None:
        if self._arriving:
            self._arriving.feed(body)

    def on_message_complete(self) -> None:
        if request := self._arriving:
            self._arriving, self._headers = None, []  # without the trailers
            request.feed(None)

    def answered(self, request: Request) -> None:
        self._unanswered.popleft()
        self._was_used = True
        if self.socket.is_closing():
            return
        if request.keep_alive:
            if self._unanswered:
                self._begin()
        elif request is self._arriving:
            self._half_closed = True
            self.socket.write_eof()  # to close now would reset it before the reply is read
        else:
            self.socket.close()
            return
        self.socket.resume_reading()

    def _begin(self) -> None:
        request = self._unanswered[0]
        request.task = self._loop.create_task(self._run(request))
        self._server.tasks.add(request.task)

    async def _run(self, request: Request) -> None:
        try:
            await self._app(request.scope, request.receive, request.send)
        except Exception:
            log.exception("A request failed outside its own handling.")
        finally:
            self._server.tasks.discard(request.task)
            if not request.over:
                self.socket.abort()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser stops at that offer."""
        head = head_without_upgrade(self._parser.get_method(), self._target, self._headers)
        if head is None:
            self._refuse(400)
            return
        self._target, self._headers = b"", []
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _refuse(self, status: int) -> None:
        if not (self._unanswered or self._arriving or self.socket.is_closing()):
            self.socket.write(refusal(status))
        self.socket.close()

    def _close_if_idle(self) -> None:
        if self._was_used or self._unanswered:
            self._was_used = False
            self._timer = self._loop.call_later(self._idle_seconds, self._close_if_idle)
        else:
            self.socket.abort()
