"""Write replies in OpenAI's shapes, whole or as server-sent events."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

from workers.engine.api.requests import ChatRequest, Request
from workers.engine.errors import RequestError

DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class Delta:
    """What one token added to a reply, and the counts so far."""

    text: str
    finish_reason: str | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    stop_string: str = ""


class ReplyWriter:
    def __init__(self, request: Request, default_model: str) -> None:
        self._chat = isinstance(request, ChatRequest)
        options = request.stream_options
        self._streams_usage = bool(request.stream and options and options.include_usage)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model or default_model,
        }

    def whole(self, text: str, last: Delta) -> bytes:
        message = {"role": "assistant", "content": text}
        choice = _choice({"message": message} if self._chat else {"text": text}, last)
        return encode(self._envelope | {"choices": [choice], "usage": _usage(last)})

    def events(self, delta: Delta) -> bytes:
        """All that one token sends, which may be nothing."""
        events = b""
        if delta.completion_tokens == 1:
            events += self._chunk({"role": "assistant", "content": delta.text})
        elif delta.text:
            events += self._chunk({"content": delta.text})
        if delta.finish_reason is None:
            return events
        events += self._chunk({}, delta)
        if self._streams_usage:
            events += event(encode(self._envelope | {"choices": [], "usage": _usage(delta)}))
        return events + DONE

    def _chunk(self, change: dict[str, str], last: Delta | None = None) -> bytes:
        content = {"delta": change} if self._chat else {"text": change.get("content", "")}
        chunk = self._envelope | {"choices": [_choice(content, last)]}
        return event(encode(chunk | {"usage": None} if self._streams_usage else chunk))


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def error_body(error: RequestError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return encode({"error": fields})


def models_body(model: str, max_model_len: int) -> bytes:
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "ace"}
    return encode({"object": "list", "data": [card | {"max_model_len": max_model_len}]})


def _choice(content: dict[str, Any], last: Delta | None) -> dict[str, Any]:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": last and last.finish_reason}
    if last and last.stop_string:
        choice["stop_reason"] = last.stop_string  # as vLLM names it
    return choice


def _usage(delta: Delta) -> dict[str, Any]:
    return {
        "prompt_tokens": delta.prompt_tokens,
        "completion_tokens": delta.completion_tokens,
        "total_tokens": delta.prompt_tokens + delta.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": delta.cached_tokens},
    }
