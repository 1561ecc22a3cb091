"""Turns an engine's error reply, in any of their shapes, into an ApiError."""

import re

import msgspec

from gateway.dialects import GENERIC, Cloud, Dialect
from gateway.dialects.overflows import ENGINE_BUSY, overflow_in
from gateway.errors import ApiError

REFUSED_KEY = "engine_refused_key"
_MAX_MESSAGE = 2000
_BAD_GEMINI_KEY = re.compile("API key (not valid|expired)|Please pass a valid API key")  # a 400
_RETRY_DELAY = re.compile(rb'"retryDelay":\s*"(\d{1,6})')  # Gemini's, in place of a header


def refusal(
    status: int, body: bytes, retry_after: bytes = b"", dialect: Dialect = GENERIC
) -> ApiError:
    """The error for the client, if no other endpoint serves the request."""
    message, error = _read(body)
    is_cloud = isinstance(dialect, Cloud)
    if status == 401 or (_BAD_GEMINI_KEY.match(message) if is_cloud else status == 403):
        message = f"The engine refused the gateway with {status}. Check the destination's api_key."
        return ApiError(502, REFUSED_KEY, message)
    if not 400 <= status < 600:
        message = f"The engine answered {status}. Redirects are not followed: give its own URL."
        return ApiError(502, "bad_engine_reply", message)
    if isinstance(dialect, Cloud) and _is_accounts_fault(status, dialect):
        return ApiError(502, "engine_error", f"{dialect.title} answered {status}: {message}")
    if status != 429 and (overflow := overflow_in(dialect, message, error)):
        return overflow
    if error and body.lstrip().startswith(b"["):
        body = msgspec.json.encode({"error": error})
    return ApiError(
        status,
        "engine_error",
        message or f"The engine answered {status}.",
        retry_after=seconds_to_wait(retry_after, body) or (1 if status == 429 else None),
        engine_body=body if error else None,
    )


def _is_accounts_fault(status: int, cloud: Cloud) -> bool:
    """No credit, no permission, or a timeout of the cloud's own: another may serve the request."""
    return status in (402, 408) or (status == 403 and not cloud.flags_input_with_403)


def seconds_to_wait(retry_after: bytes, body: bytes = b"") -> int | None:
    seconds = re.fullmatch(rb"(\d{1,6})\d*(\.\d+)?", retry_after) or _RETRY_DELAY.search(body)
    return int(seconds[1]) if seconds else None


def error_in(data: bytes) -> bool:
    """Whether an event's data, or a reply that came with status 200, reports an error."""
    if b'"error"' not in data:
        return False
    try:
        error = msgspec.json.decode(data, type=dict[str, msgspec.Raw]).get("error", b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return bytes(error).startswith((b"{", b'"'))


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
        case {"error": {"message": str(message)} as error} | [
            {"error": {"message": str(message)} as error},  # Gemini's comes in an array
            *_,
        ]:
            return message[:_MAX_MESSAGE], dict(error)
        case {"error": str(message)} | {"message": str(message)} | {"detail": str(message)}:
            return message[:_MAX_MESSAGE], {}
    return body[:_MAX_MESSAGE].decode(errors="replace").strip(), {}
