"""Lets web pages of the allowed origins call /v1. A page still needs a key: no cookie counts."""

from collections.abc import Collection

from gateway.asgi import Message, Send
from gateway.errors import ApiError
from gateway.limits.headers import NAMES as LIMIT_HEADERS

_EXPOSED = b"x-request-id, request-id, x-ace-endpoint, retry-after, x-should-retry, "
_EXPOSED += b", ".join(LIMIT_HEADERS)


def is_preflight(method: str, headers: dict[bytes, bytes]) -> bool:
    return method == "OPTIONS" and b"access-control-request-method" in headers


async def answer_preflight(
    send: Send, headers: dict[bytes, bytes], origins: Collection[str]
) -> None:
    """`send` comes from `allowing_origin`. Raises ApiError for an origin that is not allowed."""
    if not _allowed_origin(headers, origins):
        message = "Pages of this origin may not call the gateway. Add it to ACE_CORS_ORIGINS."
        raise ApiError(403, "origin_not_allowed", message)
    allowed = [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]
    await send({"type": "http.response.start", "status": 204, "headers": allowed})
    await send({"type": "http.response.body", "body": b""})


def allowing_origin(send: Send, headers: dict[bytes, bytes], origins: Collection[str]) -> Send:
    """A `send` whose reply the calling page may read, if its origin is allowed."""
    origin = _allowed_origin(headers, origins)
    if not origin:
        return send
    added = [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", _EXPOSED),
        (b"vary", b"origin"),
    ]

    async def send_allowed(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return send_allowed


def _allowed_origin(headers: dict[bytes, bytes], origins: Collection[str]) -> bytes | None:
    origin = headers.get(b"origin")
    if origin and "*" in origins:
        return b"*"
    return origin if origin and origin.decode("latin-1") in origins else None
