"""What the client APIs that are translated to chat have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator

import msgspec

from bus.sse import DONE, data_of
from gateway.apis.api import ClientApi
from gateway.apis.completion import Completion, Step, bad_reply
from gateway.apis.conversation import Json, without_strict
from gateway.errors import ApiError
from gateway.prompt.fields import Fields, raw, read
from gateway.prompt.sessions import session_of

# Engines agree on three levels of effort, and templates on no one name for thinking.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_ESSENTIAL = frozenset(
    {"model", "messages", "tools", "tool_choice", "response_format", "max_tokens", "stop"}
    | {"stream", "stream_options", "temperature", "top_p"}
)


class Translated(ClientApi, ABC):
    """A subclass gives the chat request, and says how a reply's blocks look in its API."""

    def __init__(self, fields: Fields, request_id: str, own: Collection[str], chat: Json) -> None:
        """`chat` takes the place of the API's `own` fields. Others pass as they were sent."""
        body = {name: value for name, value in fields.items() if name not in own}
        if arguments := read(fields, "chat_template_kwargs", Json):
            chat["chat_template_kwargs"] = chat.get("chat_template_kwargs", {}) | arguments
        self.streams = bool(read(fields, "stream", bool))
        if self.streams:
            chat["stream_options"] = {"include_usage": True}
        body |= {name: raw(value) for name, value in chat.items() if value is not None}
        super().__init__(body, request_id)
        self.session = session_of(fields)
        self.optional_fields = frozenset(body.keys() - _ESSENTIAL)
        if lenient := without_strict(chat.get("tools") or []):
            self.lenient_tools = raw(lenient)
        self.model = read(fields, "model", str)
        self.completion = Completion(request_id)
        self._unsent: list[bytes] = []  # so that an error can follow all that went before it
        self._events = 0

    @abstractmethod
    def whole(self) -> Json:
        """The reply, once the completion has ended."""

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def show(self, step: Step) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...

    @abstractmethod
    def failing(self, error: ApiError) -> Iterator[Json]: ...

    def numbered(self, event: Json, number: int) -> Json:
        return event

    def reply(self, body: bytes) -> bytes:
        steps = [*self.completion.read(body), *self.completion.end()]
        if not (steps or self.completion.finish_reason):
            raise bad_reply("holds no message")
        return msgspec.json.encode(self.whole())

    def events(self, events: bytes) -> bytes:
        self._start()
        for data in data_of(events):
            if data and data != DONE:
                self._queue_steps(self.completion.read(data))
        return self._flush()

    def finish(self) -> bytes:
        self._start()
        self._queue_steps(self.completion.end())
        self._queue(self.closing())
        return self._flush()

    def interrupt(self, error: ApiError) -> bytes:
        self._start()
        self._queue(self.failing(error))
        return self._flush()

    def _start(self) -> None:
        if not self._events:
            self._queue(self.opening())

    def _queue_steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._queue(self.show(step))

    def _queue(self, events: Iterable[Json]) -> None:
        for event in events:
            data = msgspec.json.encode(self.numbered(event, self._events))
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data))
            self._events += 1

    def _flush(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)


def reasoning_fields(thinks: bool | None, effort: str | None) -> Json:
    """Chat's fields for whether to think and how hard. None leaves it to the model."""
    chat: Json = {}
    if thinks is not None:
        chat["chat_template_kwargs"] = dict.fromkeys(_THINKING_SWITCHES, thinks)
    if effort and thinks is not False:
        chat["reasoning_effort"] = _EFFORTS.get(effort, "high")
    return chat


def tool_fields(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    """Engines refuse a choice without tools, and each default is best left unsaid."""
    if not tools:
        return {}
    return {
        "tools": tools,
        "tool_choice": None if choice == "auto" else choice,
        "parallel_tool_calls": False if parallel is False else None,
    }
