"""The base class of the client APIs that are translated to chat completions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import msgspec

from bus.sse import DONE, data_of
from gateway.apis.api import ClientApi
from gateway.apis.completion import BlockEvent, Completion, bad_reply
from gateway.apis.conversation import Json
from gateway.apis.tool_set import ToolSet
from gateway.dialects.dialect import Dialect
from gateway.dialects.engines import ACE
from gateway.errors import ApiError, BadRequest
from gateway.prompt.end_users import end_user_of
from gateway.prompt.fields import Fields, raw, read
from gateway.prompt.sessions import session_of

# All engines accept these three efforts. Chat templates differ in their switch for thinking.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_REQUIRED_FIELDS = frozenset(
    {"model", "messages", "tools", "tool_choice", "response_format", "max_tokens", "stop"}
    | {"stream", "stream_options", "temperature", "top_p", "logprobs", "top_logprobs"}
)


class Translation(NamedTuple):
    chat: Json  # the chat request's fields, other than those for tools. None omits a field.
    tool_set: ToolSet
    asks_about_image: bool


class TranslatedApi(ClientApi, ABC):
    """A subclass builds the chat request, and renders the reply's blocks in its own API."""

    def __init__(
        self, fields: Fields, request_id: str, own: Collection[str], translation: Translation
    ) -> None:
        """The translation replaces the API's `own` fields. All others pass through unchanged."""
        self.tool_set = translation.tool_set
        self._asks_about_image = translation.asks_about_image
        chat = translation.chat | self.tool_set.chat_fields(ACE)
        body = {name: value for name, value in fields.items() if name not in own}
        if arguments := read(fields, "chat_template_kwargs", Json):
            chat["chat_template_kwargs"] = chat.get("chat_template_kwargs", {}) | arguments
        self.streams = bool(read(fields, "stream", bool))
        if self.streams:
            chat["stream_options"] = {"include_usage": True}
        body |= {name: raw(value) for name, value in chat.items() if value is not None}
        super().__init__(body, request_id)
        self.session = session_of(fields)
        self.end_user = end_user_of(fields)
        self.optional_fields = frozenset(body.keys() - _REQUIRED_FIELDS)
        self.model = read(fields, "model", str)
        self.completion = Completion(request_id)
        self.completion.has_dispatcher = self.tool_set.has_dispatcher
        self.completion.keeps_one_call = not self.tool_set.parallel
        self.completion.needs_logprobs = bool(chat.get("logprobs"))
        self._unsent: list[bytes] = []  # events not yet returned, which precede any error
        self._events = 0

    @abstractmethod
    def response_body(self) -> Json:
        """The non-streamed reply. Called once the completion has ended."""

    @abstractmethod
    def start_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def block_events(self, change: BlockEvent) -> Iterator[Json]: ...

    @abstractmethod
    def end_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def keep_alive_event(self) -> Json: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterator[Json]: ...

    def with_sequence_number(self, event: Json, number: int) -> Json:
        return event

    def adapt(self, body: dict[str, object], dialect: Dialect) -> None:
        super().adapt(body, dialect)
        if dialect is not ACE and self.tool_set.depends_on_dialect:
            del body["tools"]
            body.pop("tool_choice", None)
            tool_fields = self.tool_set.chat_fields(dialect)
            body |= {name: value for name, value in tool_fields.items() if value is not None}

    def needs_attachment(self) -> bool:
        return self._asks_about_image

    def reply(self, body: bytes) -> bytes:
        changes = [*self.completion.read(body), *self.completion.end()]
        if not (changes or self.completion.finish_reason):
            raise bad_reply("holds no message")
        return msgspec.json.encode(self.response_body())

    def events(self, events: bytes) -> bytes:
        self._start()
        for data in data_of(events):
            if data and data != DONE:
                self._queue_blocks(self.completion.read(data))
        return self._flush()

    def finish(self) -> bytes:
        self._start()
        self._queue_blocks(self.completion.end())
        self._queue(self.end_events())
        return self._flush()

    def keep_alive(self) -> bytes:
        self._start()
        self._queue([self.keep_alive_event()])
        return self._flush()

    def interrupt(self, error: ApiError) -> bytes:
        self._start()
        self._queue(self.error_events(error))
        return self._flush()

    def _start(self) -> None:
        if not self._events:
            self._queue(self.start_events())

    def _queue_blocks(self, changes: Iterable[BlockEvent]) -> None:
        for change in changes:
            self._queue(self.block_events(change))

    def _queue(self, events: Iterable[Json]) -> None:
        for event in events:
            data = msgspec.json.encode(self.with_sequence_number(event, self._events))
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data))
            self._events += 1

    def _flush(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)


def reasoning_fields(thinks: bool | None, effort: str | None) -> Json:
    """The chat fields for thinking and its effort. None keeps the model's default."""
    chat: Json = {}
    if thinks is not None:
        chat["chat_template_kwargs"] = dict.fromkeys(_THINKING_SWITCHES, thinks)
    if effort and thinks is not False:
        chat["reasoning_effort"] = _EFFORTS.get(effort, "high")
    return chat


def unsupported(name: str, advice: str) -> BadRequest:
    return BadRequest(f"`{name}` is not supported by this gateway. {advice}", name)
