"""Makes sense of an engine's refusal, in whichever words and shape it came."""

import re

import msgspec

from gateway.errors import ApiError, Overflow

_MAX_MESSAGE = 2000
_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum (context|model) length|context (length|size|window)"
    r"|prompt is too long|should not exceed max_(num_tokens|seq_len|input_len)|`inputs` (must|tok)",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r'(?:"n_ctx":|length (?:is|of)|context (?:length|size) \(|max_(?:num_tokens|seq_len|input_len)'
    r" \(|must be <=|less than|tokens >)\s*(\d{1,12})"
)
_PROMPT = re.compile(
    r"(?:\"n_prompt_tokens\":|resulted in|[Ii]nput \(|\(length|(?:[Ii]nput|prompt) length \("
    r"|Given:|too long:)\s*(\d{1,12})"
    r"|(\d{1,12}) (?:input tokens|tokens from the input|in the messages|in your prompt)"
)
# vLLM and SGLang refuse a limit above the whole window before they look at the prompt.
_LIMIT_TOO_LARGE = re.compile(
    r"tokens=\d+ cannot be greater than max_model_len=(\d{1,12})"
    r"|tokens is too large: \d+\.\s*This model supports at most (\d{1,12})"
)


class Crowded(Overflow):
    """The prompt fits the window, but not beside the reply that was asked for."""


def refusal(
    status: int, body: bytes, retry_after: bytes, estimated_tokens: int, window: int | None
) -> ApiError:
    """What the client is told, should no other endpoint do better."""
    if status in (401, 403):
        message = f"The engine refused the gateway with {status}. Check the destination's api_key."
        return ApiError(502, "engine_refused_key", message)
    if not 400 <= status < 600:
        message = f"The engine answered {status}. Redirects are not followed: give its own URL."
        return ApiError(502, "bad_engine_reply", message)
    message, is_openai_shaped = _message(body)
    text = body[: 4 * _MAX_MESSAGE].decode(errors="replace")
    if stated := _LIMIT_TOO_LARGE.search(text):
        window = int(stated[1] or stated[2])
        return Crowded(window + 1, window, message)
    if status != 429 and _OVERFLOW.search(text):
        if stated := _WINDOW.search(text):
            window = int(stated[1])
        counted = _PROMPT.search(text)
        tokens = int(counted[1] or counted[2]) if counted else None
        if window and tokens and tokens < window:
            return Crowded(window + 1, window, message)
        if window:
            return Overflow(max(tokens or estimated_tokens, window + 1), window, message)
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
