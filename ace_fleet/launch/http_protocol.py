"""uvicorn's HTTP/1.1 for the web process, with the manners and limits of a gateway's own."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.downstream.heads import MAX_HEAD_BYTES, head_without_upgrade, refusal


class WebConnection(HttpToolsProtocol):
    """Bounds a request's head in size and time, and keeps the body of one that offers HTTP/2."""

    _head_bytes = 0
    _in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        self._head_bytes += 0 if self._in_body else len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(400)
        except httptools.HttpParserUpgrade as upgrade:
            if self._should_upgrade():
                self.handle_websocket_upgrade()
            else:
                self._decline_upgrade(data[upgrade.args[0] :])
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431)

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes = 0
        if not self._offers_another_protocol():
            self._in_body = True
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_body = False
        if not self._offers_another_protocol():
            super().on_message_complete()

    def _offers_another_protocol(self) -> bool:
        return self.parser.should_upgrade() and not self._should_upgrade()

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser stops at the offer, so a new one reads the request without it."""
        head = head_without_upgrade(self.parser.get_method(), self.url, self.headers)
        if head is None:
            self._refuse(400)
            return
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _refuse(self, status: int) -> None:
        if not self.transport.is_closing():
            self.transport.write(refusal(status))
            self.transport.close()
