"""Translates a chat reply and its stream to the Responses API."""

import time
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from gateway.apis.completion import Block, BlockDelta, BlockEvent, BlockStart, BlockStop, Kind
from gateway.apis.conversation import Json, parse_arguments
from gateway.apis.responses import stored
from gateway.apis.responses.request import OWN_FIELDS, to_chat, wants_summary
from gateway.apis.responses.tools import unwrap_input
from gateway.apis.translated import TranslatedApi
from gateway.errors import ApiError, ContextLengthExceeded
from gateway.prompt.fields import Fields, read
from gateway.store import TenantStore

MAX_ECHOED_BYTES = 1 << 20  # a stream repeats each setting three times

_NULL = Raw(b"null")
# A response repeats these settings of its request.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "top_logprobs": 0,
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}


class Responses(TranslatedApi):
    def __init__(self, fields: Fields, request_id: str) -> None:
        super().__init__(fields, request_id, OWN_FIELDS, to_chat(fields))
        self._token = stored.new_token()
        self._created_at = int(time.time())
        self._echoed = _ECHOED | {
            name: Raw(msgspec.json.format(value, indent=-1))  # an event has one line
            for name, value in fields.items()
            if name in _ECHOED and len(value) <= MAX_ECHOED_BYTES and value != _NULL
        }
        self._echoed["previous_response_id"] = read(fields, stored.RESOLVED_ID, str)
        self._wants_summary = wants_summary(fields)
        wants_store = read(fields, "store", bool) is not False
        self._history = stored.input_items(fields) if wants_store else None
        self._request_bytes = sum(map(len, fields.values()))
        self._store: TenantStore | None = None
        self._final: Json | None = None  # the response as it ended

    def store_in(self, store: TenantStore) -> None:
        if self._history and self._request_bytes <= store.max_value_bytes:
            self._store = store

    def close(self) -> None:
        """Also stores a stream that was cut, since its client may refer to the items that came."""
        if self._store and self._history and (self._final or self.completion.blocks):
            response = self._final or self._cut_short("cancelled")
            stored.save(self._store, self._token, response, self._history)

    def response_body(self) -> Json:
        reason = _INCOMPLETE.get(self.completion.finish_reason or "")
        self._final = self._response("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "output": [self._whole_item(block) for block in self.completion.blocks],
            "usage": self._usage(),
        }
        return self._final

    def start_events(self) -> Iterator[Json]:
        response = self._response("in_progress")
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def block_events(self, change: BlockEvent) -> Iterator[Json]:
        match change:
            case BlockStart(block):
                item = self._item(block, "", "in_progress")
                if block.kind is not Kind.CALL:
                    item["content"] = []
                yield _item_event("added", block, item)
                if block.kind is not Kind.CALL:
                    yield self._event(block, "content_part.added", part=_part(block, ""))
            case BlockDelta(block, piece, logprobs) if block.kind is Kind.TEXT:
                yield self._event(block, "output_text.delta", delta=piece, logprobs=logprobs)
            case BlockDelta(block, piece, _) if block.kind is Kind.REASONING:
                yield self._event(block, "reasoning_text.delta", delta=piece)
            case BlockDelta(block, piece, _) if self.tool_set.origin(block.name).kind == "function":
                yield self._event(block, "function_call_arguments.delta", delta=piece)
            case BlockStop(block):
                yield from self._block_stop_events(block)

    def end_events(self) -> Iterator[Json]:
        response = self.response_body()
        yield {"type": f"response.{response['status']}", "response": response}

    def keep_alive_event(self) -> Json:
        """Codex's idle timer goes by events, and so would not notice a comment."""
        return {"type": "response.in_progress", "response": self._response("in_progress")}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        """OpenAI's clients raise on the first event, and Codex reads the second."""
        details = {"code": error.code, "message": error.message, "param": error.param}
        yield {"type": "error", **details, "error": details}
        failure = details | {"code": _failure_code(error)}
        self._final = self._cut_short("failed") | {"error": failure}
        yield {"type": "response.failed", "response": self._final}

    def reports_in_stream(self, error: ApiError) -> bool:
        """Codex recognises a context overflow only in a stream, and not in a 400 reply."""
        return self.streams and isinstance(error, ContextLengthExceeded)

    def with_sequence_number(self, event: Json, number: int) -> Json:
        return event | {"sequence_number": number}

    def _block_stop_events(self, block: Block) -> Iterator[Json]:
        item = self._whole_item(block)
        match item:
            case {"type": "custom_tool_call", "input": text}:
                # A custom tool's input is wrapped in JSON, which can be decoded only when complete.
                yield self._event(block, "custom_tool_call_input.delta", delta=text)
                yield self._event(block, "custom_tool_call_input.done", input=text)
            case {"type": "function_call", "name": name, "arguments": text}:
                yield self._event(block, "function_call_arguments.done", name=name, arguments=text)
            case {"content": [part]}:
                whole = {name: part[name] for name in ("text", "logprobs") if name in part}
                yield self._event(block, f"{part['type']}.done", **whole)
                yield self._event(block, "content_part.done", part=part)
        for part in item.get("summary", ()):
            where = {"item_id": item["id"], "output_index": block.index, "summary_index": 0}
            for what, value in (
                ("part.added", {"part": part | {"text": ""}}),
                ("text.delta", {"delta": part["text"]}),
                ("text.done", {"text": part["text"]}),
                ("part.done", {"part": part}),
            ):
                yield {"type": f"response.reasoning_summary_{what}", **where, **value}
        yield _item_event("done", block, item)

    def _event(self, block: Block, what: str, **more: object) -> Json:
        event = {"type": f"response.{what}", "item_id": self._item_id(block), **more}
        event["output_index"] = block.index
        if block.kind is not Kind.CALL:
            event["content_index"] = 0
        return event

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._token}{block.index}"

    def _whole_item(self, block: Block) -> Json:
        return self._item(block, block.text, "incomplete" if block.is_truncated else "completed")

    def _item(self, block: Block, text: str, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind is Kind.REASONING:
            # Many clients show only a summary, so the reasoning itself stands in for one.
            summary = {"type": "summary_text", "text": text}
            item["summary"] = [summary] if text and self._wants_summary else []
            return {**item, "type": "reasoning", "content": [_part(block, text)]}
        if block.kind is Kind.TEXT:
            return {**item, "type": "message", "role": "assistant", "content": [_part(block, text)]}
        origin = self.tool_set.origin(block.name)
        item["call_id"] = block.call_id
        if origin.kind == "tool_search":
            search = {"execution": "client", "arguments": parse_arguments(text) or {}}
            return {**item, "type": "tool_search_call", **search}
        item["name"] = origin.name
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.kind == "custom":
            return {**item, "type": "custom_tool_call", "input": unwrap_input(text)}
        return {**item, "type": "function_call", "arguments": text}

    def _cut_short(self, status: str) -> Json:
        output = [self._whole_item(block) for block in self.completion.blocks]
        if output:
            output[-1]["status"] = "incomplete"
        return self._response(status) | {"output": output}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": self._store is not None,
            **self._echoed,
        }

    def _usage(self) -> Json:
        usage = self.completion.usage
        prompt, reply = usage.prompt_tokens or 0, usage.completion_tokens or 0
        cache = {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0}
        return {
            "input_tokens": prompt,
            "input_tokens_details": cache,
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens or 0},
            "total_tokens": prompt + reply,
        }


class InputTokens(Responses):
    """Answers with the estimate that routing uses, since the gateway has no tokenizer."""

    def answer_at_once(self, estimated_tokens: int) -> bytes:
        count = {"object": "response.input_tokens", "input_tokens": estimated_tokens}
        return msgspec.json.encode(count)


def _failure_code(error: ApiError) -> str:
    """A failed response has one of a few codes, by which Codex decides whether to try again."""
    if isinstance(error, ContextLengthExceeded):
        return error.code
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 else "invalid_prompt"


def _part(block: Block, text: str) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {
        "type": "output_text",
        "text": text,
        "annotations": [],
        "logprobs": block.logprobs if text else [],
    }


def _item_event(change: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{change}", "output_index": block.index, "item": item}
