"""Turns an engine's error reply, in any of their shapes, into an ApiError."""

import re

import msgspec

from gateway.dialects import GENERIC, Dialect
from gateway.dialects.overflows import ENGINE_BUSY, overflow_in
from gateway.errors import ApiError

REFUSED_KEY = "engine_refused_key"
_MAX_MESSAGE = 2000


def refusal(
    status: int, body: bytes, retry_after: bytes = b"", dialect: Dialect = GENERIC
) -> ApiError:
    """The error for the client, if no other endpoint serves the request."""
    if status in (401, 403):
        message = f"The engine refused the gateway with {status}. Check the destination's api_key."
        return ApiError(502, REFUSED_KEY, message)
    if not 400 <= status < 600:
        message = f"The engine answered {status}. Redirects are not followed: give its own URL."
        return ApiError(502, "bad_engine_reply", message)
    message, error = _read(body)
    if status != 429 and (overflow := overflow_in(dialect, message, error)):
        return overflow
    wait = int(retry_after[:6]) if retry_after.isdigit() else None
    return ApiError(
        status,
        "engine_error",
        message or f"The engine answered {status}.",
        retry_after=wait or (1 if status == 429 else None),
        engine_body=body if error else None,
    )


def is_engines_fault(error: ApiError) -> bool:
    """A route that the model lacks (501) is the client's mistake, and a full pool is load."""
    return error.status >= 500 and error.status != 501 and error.code != ENGINE_BUSY


def status_of_event(data: bytes) -> int:
    """The status that an error event stands for."""
    code = re.search(rb'"code":\s*([45]\d\d)\b', data)
    if code:
        return int(code[1])
    return 400 if re.search(rb'"type":\s*"invalid_request_error"', data) else 500


def _read(body: bytes) -> tuple[str, dict[str, object]]:
    """The message, and the error object if the reply has OpenAI's shape."""
    try:
        reply = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        reply = None
    match reply:
        case {"error": {"message": str(message)} as error}:
            return message[:_MAX_MESSAGE], dict(error)
        case {"error": str(message)} | {"message": str(message)} | {"detail": str(message)}:
            return message[:_MAX_MESSAGE], {}
    return body[:_MAX_MESSAGE].decode(errors="replace").strip(), {}
