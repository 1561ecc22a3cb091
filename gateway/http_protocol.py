"""uvicorn's HTTP/1.1 protocol, with the limits and client support that no option of it gives."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

MAX_HEADER_BYTES = 64 << 10
ON_STOP = "on_stop"  # in the lifespan's state: a function to call when the server begins to stop


class HttpProtocol(HttpToolsProtocol):
    """Bounds headers and trailers in size and time. The parser calls the `on_` methods."""

    _header_bytes = 0  # read since the last byte of a body, or the end of the last headers
    _in_body = _half_closed = False
    _keep_alive = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        """Unlike uvicorn's, it leaves the keep-alive timer running until the headers are whole."""
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(400)
        except httptools.HttpParserUpgrade as upgrade:
            if self._should_upgrade():
                self.handle_websocket_upgrade()
            else:
                self._decline_upgrade(data[upgrade.args[0] :])
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(431)

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()
        if self._header_bytes > MAX_HEADER_BYTES and len(self._head()) > MAX_HEADER_BYTES:
            self._refuse(431)
        self._header_bytes = 0
        if self.parser.should_upgrade() or self.transport.is_closing() or self._half_closed:
            self.scope["method"] = self.parser.get_method().decode()
            return
        super().on_headers_complete()
        self.headers = []  # or trailers would join the request's headers
        # Closing while a body is arriving resets the connection before the reply is read.
        self._in_body, self._keep_alive, self.cycle.keep_alive = True, self.cycle.keep_alive, True
        if self.scope["http_version"] == "1.0":
            _send_unchunked(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._in_body:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self.cycle.keep_alive &= self._keep_alive
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        body_unread = self._in_body and self.cycle.response_complete
        ends_here = self.expect_100_continue or not self._keep_alive
        if body_unread and ends_here and not self.transport.is_closing():
            self._half_closed = True
            self.transport.write_eof()

    def shutdown(self) -> None:
        """ASGI tells an application of a stop only after its requests, which is too late."""
        if ON_STOP in self.app_state:
            self.app_state[ON_STOP]()
        super().shutdown()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser stops at the offer."""
        if all(name != b"upgrade" for name, _ in self.headers):  # a CONNECT request
            self._refuse(400)
            return
        head = self._head()
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _head(self) -> bytes:
        """The request line and the headers, without an offer of another protocol."""
        lines = b"".join(b"%b: %b\r\n" % each for each in self.headers if each[0] != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, lines)

    def _refuse(self, status: int) -> None:
        if self.transport.is_closing():
            return
        replying = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not (replying or self._half_closed):
            self.transport.write(STATUS_LINE[status] + b"connection: close\r\n\r\n")
        self.transport.close()


def _send_unchunked(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0, which nginx speaks to upstreams by default, has no chunks."""
    send = cycle.send

    async def send_unchunked(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_unchunked  # type: ignore[method-assign]
