"""One request on a client's connection, as ASGI's `receive` and `send`."""

import asyncio
from typing import Protocol

from gateway.asgi import Headers, Message, Scope
from gateway.downstream.heads import STATUS_LINES, header_lines

BUFFER_BYTES = 256 << 10  # of a body that the application has not asked for yet


class Connection(Protocol):
    socket: asyncio.Transport
    writable: asyncio.Event | None

    def answered(self, request: "Request") -> None: ...


class Request:
    def __init__(
        self, connection: Connection, scope: Scope, modern: bool, keep_alive: bool
    ) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.over = False  # answered, or the client has gone
        self.task: asyncio.Task[None] | None = None
        self._connection = connection
        self._chunked = modern  # unless the reply's length is given
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._complete = self._delivered = self._invited = False
        self._waiter: asyncio.Future[None] | None = None
        self._head = b""

    def feed(self, chunk: bytes | None) -> None:
        """A piece of the body, or None at its end."""
        if chunk is None:
            self._complete = True
        elif not self.over:
            self._chunks.append(chunk)
            self._buffered += len(chunk)
            if self._buffered > BUFFER_BYTES:
                self._connection.socket.pause_reading()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def end(self) -> None:
        self.over = True
        self.feed(b"")

    async def receive(self) -> Message:
        socket = self._connection.socket
        while not self.over:
            if self._chunks or (self._complete and not self._delivered):
                if self._buffered > BUFFER_BYTES and not socket.is_closing():
                    socket.resume_reading()
                body = b"".join(self._chunks)
                self._chunks, self._buffered, self._delivered = [], 0, self._complete
                return {"type": "http.request", "body": body, "more_body": not self._complete}
            if self._awaits_invitation() and not socket.is_closing():
                self._invited = True
                socket.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        connection = self._connection
        if connection.writable:
            await connection.writable.wait()
        if connection.socket.is_closing():
            return
        if "status" in message:
            self._prepare_head(message["status"], message["headers"])
            return
        body, more = message["body"], message.get("more_body")
        if self._chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body = body if more else body + b"0\r\n\r\n"
        if self._head:
            body = self._head if self.scope["method"] == "HEAD" else self._head + body
            self._head = b""
        connection.socket.write(body)
        if not more:
            self.end()
            connection.answered(self)

    def _prepare_head(self, status: int, headers: Headers) -> None:
        lines = header_lines(headers)
        if b"\r\ncontent-length:" in lines:
            self._chunked = False
        elif self._chunked:
            lines += b"transfer-encoding: chunked\r\n"
        if not self.keep_alive or self._awaits_invitation():  # then its body will never come
            self.keep_alive = False
            lines += b"connection: close\r\n"
        self._head = b"%b%b\r\n" % (STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status, lines)

    def _awaits_invitation(self) -> bool:
        if self._complete or self._invited:
            return False
        return any(name == b"expect" for name, _ in self.scope["headers"])
