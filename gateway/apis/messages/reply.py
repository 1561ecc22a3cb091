"""Translates a chat reply, its stream and its errors to the Messages API."""

import time
from collections.abc import Iterator

import msgspec

from gateway.apis.completion import Block, BlockDelta, BlockEvent, BlockStart, BlockStop, Kind
from gateway.apis.conversation import Json, parse_arguments
from gateway.apis.messages.request import OWN_FIELDS, thinks, to_chat
from gateway.apis.translated import TranslatedApi
from gateway.asgi import Headers
from gateway.errors import ApiError, BadRequest, ContextLengthExceeded
from gateway.limits.headers import anthropic_headers
from gateway.limits.rate_limits import Allowance
from gateway.prompt.fields import Fields
from gateway.prompt.sessions import session_in_metadata

# Clients keep a thinking block only if it is signed. Nothing checks the signature here.
SIGNATURE = "dW5zaWduZWQ="

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class Messages(TranslatedApi):
    needs_max_tokens = True

    def __init__(self, fields: Fields, request_id: str) -> None:
        translation = to_chat(fields)
        chat = translation.chat
        if self.needs_max_tokens and chat["max_tokens"] is None:
            raise BadRequest("`max_tokens` is required: the longest reply wanted.", "max_tokens")
        super().__init__(fields, request_id, OWN_FIELDS, translation)
        self.session = self.session or session_in_metadata(fields)
        self.completion.keeps_reasoning = thinks(fields) is not False
        self._stop_sequences: list[str] = chat["stop"] or []

    def response_body(self) -> Json:
        content = [_whole_block(block) for block in self.completion.blocks]
        return {**self._head(), "content": content, **self._stop(), "usage": self._usage()}

    def start_events(self) -> Iterator[Json]:
        """Engines count tokens at a stream's end, so `message_delta` brings all the counts."""
        yield {"type": "message_start", "message": self.response_body() | {"stop_reason": None}}

    def block_events(self, change: BlockEvent) -> Iterator[Json]:
        index = change.block.index
        match change:
            case BlockStart(block):
                empty = _empty(block)
                yield {"type": "content_block_start", "index": index, "content_block": empty}
            case BlockDelta(block, piece, _):
                kind, name = _DELTAS[block.kind]
                yield _delta(index, {"type": kind, name: piece})
            case BlockStop(block):
                if block.kind is Kind.REASONING:
                    yield _delta(index, {"type": "signature_delta", "signature": SIGNATURE})
                yield {"type": "content_block_stop", "index": index}

    def end_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive_event(self) -> Json:
        return {"type": "ping"}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        yield _error(error)

    @staticmethod
    def limit_headers(allowances: dict[str, Allowance]) -> Headers:
        return anthropic_headers(allowances, time.time())

    @classmethod
    def error(cls, error: ApiError) -> bytes:
        return msgspec.json.encode(_error(error))

    def _head(self) -> Json:
        message_id = f"msg_{self.request_id.removeprefix('req_')}"
        return {"id": message_id, "type": "message", "role": "assistant", "model": self.model}

    def _stop(self) -> Json:
        completion, sequence = self.completion, None
        if completion.finish_reason == "length":
            reason = "max_tokens"
        elif completion.finish_reason == "content_filter":
            reason = "refusal"
        elif any(block.kind is Kind.CALL for block in completion.blocks):
            reason = "tool_use"
        elif completion.stop_string in self._stop_sequences:
            reason, sequence = "stop_sequence", completion.stop_string
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Unlike chat's `prompt_tokens`, `input_tokens` leaves out what was cached."""
        usage = self.completion.usage
        return {
            "input_tokens": max(0, (usage.prompt_tokens or 0) - (usage.cached_tokens or 0)),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens or 0,
            "output_tokens": usage.completion_tokens or 0,
        }


class CountTokens(Messages):
    """Answers with the estimate that routing uses, since the gateway has no tokenizer."""

    needs_max_tokens = False

    def answer_at_once(self, estimated_tokens: int) -> bytes:
        return msgspec.json.encode({"input_tokens": estimated_tokens})


def _empty(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _whole_block(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return _empty(block) | {"thinking": block.text, "signature": SIGNATURE}
    if block.kind is Kind.TEXT:
        return _empty(block) | {"text": block.text}
    arguments = parse_arguments(block.text)
    return _empty(block) | {
        "input": {"invalid_json": block.text} if arguments is None else arguments
    }


def _delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _error(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextLengthExceeded):
        # Claude Code shortens its history only if the message has this wording.
        message = "prompt is too long"
        if error.prompt_tokens and error.window:
            message += f": {error.prompt_tokens} tokens > {error.window} maximum"
        elif error.window:
            message += f": the maximum is {error.window} tokens"
    fallback = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"type": _ERROR_TYPES.get(error.status, fallback), "message": message}
    if not error.should_retry:  # its type alone would read as a limit that soon passes
        details["code"] = error.code
    return {"type": "error", "error": details}
