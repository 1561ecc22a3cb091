"""Write replies as OpenAI does, whole or as server-sent events."""

import secrets
import time
from collections.abc import Sequence

from msgspec.json import encode

from workers.engine.api.choice import Delta
from workers.engine.api.planning import Plan
from workers.engine.api.requests import ChatRequest
from workers.engine.api.shapes import ChatShape, Json, Spell, TextShape
from workers.engine.errors import RequestError

DONE = b"data: [DONE]\n\n"


class ReplyWriter:
    def __init__(self, plan: Plan, default_model: str, spell: Spell, extras: Json) -> None:
        """`extras` stand at the top level of the reply, and of each chunk."""
        request = plan.request
        is_chat = isinstance(request, ChatRequest)
        self._shape = shape = ChatShape(spell) if is_chat else TextShape(spell, plan.echo)
        self._choices = plan.choices
        self._unbegun = set(range(len(plan.choices)))
        self._unfinished = len(plan.choices)
        self._has_logprobs = request.alternatives() is not None
        options = request.stream_options
        self._streams_usage = bool(request.stream and options and options.include_usage)
        self._envelope = {
            "id": f"{shape.id_prefix}-{secrets.token_hex(12)}",
            "object": shape.chunk_object if request.stream else shape.whole_object,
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
            choices.append(self._choice(index, self._shape.whole(own), own) | _ending(own[-1]))
        return encode(self._envelope | {"choices": choices, "usage": self._usage()})

    def events(self, delta: Delta) -> bytes:
        """All that one token sends, which may be nothing."""
        shape, index, events = self._shape, delta.index, b""
        first = index in self._unbegun
        self._unbegun.discard(index)
        if first and self._has_logprobs and isinstance(shape, ChatShape):
            # OpenAI's client counts the log probabilities of a choice's first chunk twice.
            events, first = self._chunk(self._choice(index, shape.opening(), [])), False
        change = shape.change(delta, first=first)
        if change or (self._has_logprobs and delta.pick):
            events += self._chunk(self._choice(index, change or shape.no_change(), [delta]))
        if delta.finish_reason is None:
            return events
        events += self._chunk(self._choice(index, shape.no_change(), []) | _ending(delta))
        self._unfinished -= 1
        if self._unfinished:
            return events
        if self._streams_usage:
            events += event(encode(self._envelope | {"choices": [], "usage": self._usage()}))
        return events + DONE

    def _choice(self, index: int, content: Json, deltas: Sequence[Delta]) -> Json:
        logprobs = None
        if self._has_logprobs and deltas:
            logprobs = self._shape.logprobs(index, [each.pick for each in deltas if each.pick])
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": None}

    def _chunk(self, choice: Json) -> bytes:
        return event(encode(self._envelope | {"choices": [choice]}))

    def _usage(self) -> Json:
        first, replied = self._choices[0].sequence, sum(each.tokens for each in self._choices)
        reasoned = sum(each.reasoning_tokens for each in self._choices)
        return {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": replied,
            "total_tokens": first.prompt_tokens + replied,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoned},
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


def _ending(last: Delta) -> Json:
    if last.stop_reason is None:
        return {"finish_reason": last.finish_reason}
    return {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}  # as vLLM has it
