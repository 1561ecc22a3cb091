"""An engine that costs almost nothing, so that a benchmark measures the router in front of it."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import cast

import httptools

MODEL = "mock-model"
STREAM_TOKENS = 64
_MAX_CHUNKS = 32  # of a body that are read; joining a huge one would pause the streams

# What sglang-router asks of a worker before it will use one.
SGLANG_PAGES = {
    "/server_info": (200, json.dumps({"model_path": MODEL, "served_model_name": MODEL})),
    "/model_info": (200, json.dumps({"model_path": MODEL, "is_generation": True})),
}


def _whole(body: str, status: int = 200) -> bytes:
    head = f"HTTP/1.1 {status} OK\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n"
    return f"{len(event):x}\r\n{event}\r\n".encode()


def _completion(kind: str, choices: list[dict[str, object]], **more: object) -> str:
    head = {"id": "chatcmpl-1", "object": kind, "created": 1, "model": MODEL}
    return json.dumps({**head, "choices": [{"index": 0, **each} for each in choices], **more})


def _event(choices: list[dict[str, object]], **more: object) -> bytes:
    return _chunk(_completion("chat.completion.chunk", choices, **more))


_USAGE = {"prompt_tokens": 512, "completion_tokens": STREAM_TOKENS, "total_tokens": 576}
_MESSAGE = {"role": "assistant", "content": " word" * STREAM_TOKENS}
_REPLY = _whole(
    _completion("chat.completion", [{"message": _MESSAGE, "finish_reason": "stop"}], usage=_USAGE)
)
_STREAM = [
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
    *[_event([{"delta": {"content": " word"}, "finish_reason": None}])] * STREAM_TOKENS,
    _event([{"delta": {}, "finish_reason": "stop"}])
    + _event([], usage=_USAGE)
    + _chunk("[DONE]")
    + b"0\r\n\r\n",
]
_PAGES = {
    b"/health": _whole("{}"),
    b"/v1/models": _whole(json.dumps({"data": [{"id": MODEL, "owned_by": "sglang"}]})),
    **{path.encode(): _whole(text) for path, (_, text) in SGLANG_PAGES.items()},
}


class _Connection(asyncio.Protocol):
    def __init__(self, token_seconds: float) -> None:
        self._token_seconds = token_seconds
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # sglang-router tries gRPC too
            self._socket.close()

    def on_url(self, path: bytes) -> None:
        self._path, self._body = path, []

    def on_body(self, body: bytes) -> None:
        if len(self._body) < _MAX_CHUNKS:
            self._body.append(body)

    def on_message_complete(self) -> None:
        body = b"".join(self._body)
        if not body:
            self._socket.write(_PAGES.get(self._path) or _whole("{}", 404))
        elif b'"stream":true' in body or b'"stream": true' in body:
            self._stream(0)
        else:
            self._socket.write(_REPLY)

    def _stream(self, position: int) -> None:
        if position < len(_STREAM) and not self._socket.is_closing():
            self._socket.write(_STREAM[position])
            asyncio.get_running_loop().call_later(self._token_seconds, self._stream, position + 1)


@contextlib.asynccontextmanager
async def canned_engines(count: int, token_seconds: float = 0.01) -> AsyncIterator[list[str]]:
    """Their URLs."""
    loop = asyncio.get_running_loop()
    servers = [
        await loop.create_server(lambda: _Connection(token_seconds), "127.0.0.1", 0, backlog=4096)
        for _ in range(count)
    ]
    yield [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    for server in servers:
        server.close()
