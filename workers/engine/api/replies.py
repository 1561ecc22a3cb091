"""Write replies as OpenAI does, whole or as server-sent events."""

import secrets
import time
from collections.abc import Sequence

from msgspec.json import encode

from workers.engine.api.choice import Delta
from workers.engine.api.formats import ChatFormat, CompletionFormat, Json, TokenBytes
from workers.engine.api.preprocessor import PreparedRequest
from workers.engine.api.protocol import ChatRequest
from workers.engine.errors import RequestError

DONE = b"data: [DONE]\n\n"


class ReplyWriter:
    def __init__(
        self, prepared: PreparedRequest, default_model: str, token_bytes: TokenBytes, extras: Json
    ) -> None:
        """`extras` are added at the top level of the reply, and of each chunk."""
        request = prepared.request
        is_chat = isinstance(request, ChatRequest)
        self._layout = layout = (
            ChatFormat(token_bytes) if is_chat else CompletionFormat(token_bytes, prepared.echo)
        )
        self._choices = prepared.choices
        self._unstarted = set(range(len(prepared.choices)))
        self._unfinished = len(prepared.choices)
        self._has_logprobs = request.num_top_logprobs() is not None
        options = request.stream_options
        self._streams_usage = bool(request.stream and options and options.include_usage)
        self._envelope = {
            "id": f"{layout.id_prefix}-{secrets.token_hex(12)}",
            "object": layout.chunk_object if request.stream else layout.whole_object,
            "created": int(time.time()),
            "model": request.model or default_model,
            **extras,
        }
        if self._streams_usage:
            self._envelope["usage"] = None

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        choices = []
        for index in range(len(self._choices)):
            own = [delta for delta in deltas if delta.index == index]
            choices.append(
                self._choice(index, self._layout.whole(own), own) | _finish_fields(own[-1])
            )
        return encode(self._envelope | {"choices": choices, "usage": self._usage()})

    def events(self, delta: Delta) -> bytes:
        """The server-sent events for one token. There may be none."""
        layout, index, events = self._layout, delta.index, b""
        first = index in self._unstarted
        self._unstarted.discard(index)
        if first and self._has_logprobs and isinstance(layout, ChatFormat):
            # OpenAI's client counts the log probabilities of a choice's first chunk twice.
            events, first = self._chunk(self._choice(index, layout.opening(), [])), False
        change = layout.change(delta, first=first)
        if change or (self._has_logprobs and delta.sampled):
            events += self._chunk(self._choice(index, change or layout.no_change(), [delta]))
        if delta.finish_reason is None:
            return events
        events += self._chunk(self._choice(index, layout.no_change(), []) | _finish_fields(delta))
        self._unfinished -= 1
        if self._unfinished:
            return events
        if self._streams_usage:
            events += event(encode(self._envelope | {"choices": [], "usage": self._usage()}))
        return events + DONE

    def _choice(self, index: int, content: Json, deltas: Sequence[Delta]) -> Json:
        logprobs = None
        if self._has_logprobs and deltas:
            logprobs = self._layout.logprobs(
                index, [each.sampled for each in deltas if each.sampled]
            )
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": None}

    def _chunk(self, choice: Json) -> bytes:
        return event(encode(self._envelope | {"choices": [choice]}))

    def _usage(self) -> Json:
        first, completion_tokens = (
            self._choices[0].sequence,
            sum(each.tokens for each in self._choices),
        )
        reasoning_tokens = sum(each.reasoning_tokens for each in self._choices)
        return {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": first.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def error_body(error: RequestError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return encode({"error": fields})


def models_body(model: str, max_model_len: int) -> bytes:
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "ace"}
    return encode({"object": "list", "data": [card | {"max_model_len": max_model_len}]})


def metrics_body(num_steps: int) -> bytes:
    """Prometheus text. A gateway tells a busy engine from a hung one by this counter."""
    return (
        "# HELP ace_engine_steps_total Forward passes, of prefill and of decode.\n"
        "# TYPE ace_engine_steps_total counter\n"
        f"ace_engine_steps_total {num_steps}\n"
    ).encode()


def _finish_fields(last: Delta) -> Json:
    if last.stop_reason is None:
        return {"finish_reason": last.finish_reason}
    return {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}  # as vLLM has it
