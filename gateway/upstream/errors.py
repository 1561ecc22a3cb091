"""Turns an engine's error reply, in any of their shapes, into an ApiError."""

import re

import msgspec

from gateway.dialects.overflows import overflow_in
from gateway.errors import ApiError

_MAX_MESSAGE = 2000


def refusal(
    status: int, body: bytes, retry_after: bytes, estimated_tokens: int, window: int | None
) -> ApiError:
    """The error for the client, if no other endpoint serves the request."""
    if status in (401, 403):
        message = f"The engine refused the gateway with {status}. Check the destination's api_key."
        return ApiError(502, "engine_refused_key", message)
    if not 400 <= status < 600:
        message = f"The engine answered {status}. Redirects are not followed: give its own URL."
        return ApiError(502, "bad_engine_reply", message)
    message, is_openai_shaped = _message(body)
    text = body[: 4 * _MAX_MESSAGE].decode(errors="replace")
    if status != 429 and (overflow := overflow_in(text, message, estimated_tokens, window)):
        return overflow
    wait = int(retry_after[:6]) if retry_after.isdigit() else None
    return ApiError(
        status,
        "engine_error",
        message or f"The engine answered {status}.",
        retry_after=wait or (1 if status == 429 else None),
        engine_body=body if is_openai_shaped else None,
    )


def status_of_event(data: bytes) -> int:
    """The status that an error event stands for."""
    code = re.search(rb'"code":\s*([45]\d\d)\b', data)
    return int(code[1]) if code else 500


def _message(body: bytes) -> tuple[str, bool]:
    try:
        reply = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        reply = None
    match reply:
        case {"error": {"message": str(message)}}:
            return message[:_MAX_MESSAGE], True
        case {"error": str(message)} | {"message": str(message)} | {"detail": str(message)}:
            return message[:_MAX_MESSAGE], False
    return body[:_MAX_MESSAGE].decode(errors="replace").strip(), False
