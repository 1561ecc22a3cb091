"""Bounds a request's body. Django spools all of it to disk before it asks who sent it."""

import json
from dataclasses import dataclass
from typing import Any

from gateway.asgi import Receive, Scope, Send, respond

MAX_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 32 << 20  # of a trace for the planner

_TAKE_TRACES = ("/planner", "/api/v1/plans")


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class BodyLimit:
    application: Any

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        takes_trace = scope["path"].rstrip("/") in _TAKE_TRACES
        limit = MAX_BYTES + MAX_UPLOAD_BYTES * takes_trace
        received = 0

        async def counted() -> Any:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise _TooLarge
            return message

        try:
            await self.application(scope, counted, send)
        except _TooLarge:
            refusal = {"detail": f"The body is larger than {limit >> 20} MiB."}
            await respond(send, 413, json.dumps(refusal).encode(), [(b"connection", b"close")])
