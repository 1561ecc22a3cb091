"""Builds chat messages from another API's history, keeping the prefix of earlier turns.

No message is moved to the top, and none is changed by a later one, so cached prefixes stay valid.
The result is one that every engine takes: each tool call has a result, and each result a call.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from gateway.errors import BadRequest
from gateway.prompt.json_limits import MAX_TEXT_BYTES, joined, too_much_text
from gateway.prompt.repairs import attachment_note, valid_arguments, without_billing

MAX_PARTS = 50_000  # content blocks, in a whole history

Json = dict[str, Any]

_SEPARATOR = "\n\n"
_NO_RESULT = "[The call has no result.]"


class Image(NamedTuple):
    url: str


class Unreadable(NamedTuple):
    """An attachment that chat cannot carry, such as a PDF. The model gets a note in its place."""

    kind: str


Part = str | Image | Unreadable


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None


class Conversation:
    """Merges adjacent messages of one role, as many chat templates require."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._unanswered: Counter[str] = Counter()  # the ids of the last assistant turn's calls
        self._question: list[Part] = []  # the last user message, unless the model has answered it
        self._parts = 0

    @property
    def is_empty(self) -> bool:
        return not self._turns

    @property
    def asks_about_image(self) -> bool:
        return any(isinstance(part, Image) for part in self._question)

    def count_parts(self, count: int) -> None:
        """Call it before translating a list of content blocks."""
        self._parts += count
        check_size(self._parts, MAX_PARTS, "parts of content")

    def system(self, parts: list[Part]) -> None:
        """A late system message becomes user text: templates move it to the top, or reject it."""
        kept = [without_billing(part) if isinstance(part, str) else part for part in parts]
        is_late = bool(self._turns) and self._turns[-1].role != "system"
        if any(kept):
            self._turn("user" if is_late else "system").parts += kept

    def user(self, parts: list[Part]) -> None:
        self._turn("user").parts += parts
        # Agents put a tool's attachments in a user message after its result.
        follows_result = [turn.role for turn in self._turns[-2:]] == ["tool", "user"]
        self._question = [] if follows_result else parts

    def context(self, text: str) -> None:
        """Adds what neither the user nor the model wrote."""
        if text:
            self._turn("user").parts.append(text)

    def assistant(self, parts: list[Part]) -> None:
        """Chat takes only text from the assistant."""
        if any(parts):
            self._turn("assistant").parts += map(_text, parts)

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": valid_arguments(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)
        self._unanswered[call_id] += 1

    def result(self, call_id: str, parts: list[Part]) -> None:
        """Adds a tool result right after its call. Its images follow in a user message."""
        self._question = []
        if not self._unanswered[call_id]:
            self._turn("user").parts += ["[The result of an earlier tool call]", *parts]
            return
        self._unanswered[call_id] -= 1
        self._add_result(call_id, [part for part in parts if not isinstance(part, Image)])
        if images := [part for part in parts if isinstance(part, Image)]:
            self._turn("user").parts += images

    def messages(self, param: str) -> list[Json]:
        """Refuses an unreadable attachment only in the message that the model is to answer."""
        for part in self._question:
            if isinstance(part, Unreadable):
                raise BadRequest(
                    f"The last message of `{param}` has content of type `{part.kind[:64]}` that "
                    "engines cannot read. Send text, images by URL or in base64, and documents as "
                    "plain text.",
                    param,
                )
        self._close_calls()
        return [_message(turn) for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            if role == "assistant":
                self._close_calls()
                self._question = []
            self._turns.append(_Turn(role))
        return self._turns[-1]

    def _close_calls(self) -> None:
        for call_id in self._unanswered.elements():
            self._add_result(call_id, [_NO_RESULT])
        self._unanswered.clear()

    def _add_result(self, call_id: str, parts: list[Part]) -> None:
        position = len(self._turns) - (self._turns[-1].role == "user")
        self._turns.insert(position, _Turn("tool", parts, call_id=call_id))


def check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BadRequest(f"The request has more than {limit:,} {what}. Send fewer.")


def as_arguments(value: object) -> str:
    """Encodes a tool call's arguments, with the spacing that models generate."""
    encoded = msgspec.json.encode(value)
    if len(encoded) <= MAX_TEXT_BYTES:
        return msgspec.json.format(encoded, indent=0).decode()
    if not encoded.isascii():
        raise too_much_text()
    return encoded.decode()  # spacing it would pause the streams


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Decodes a tool call's arguments. Returns None unless they are a complete JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _message(turn: _Turn) -> Json:
    message: Json = {"role": turn.role, "content": _content([part for part in turn.parts if part])}
    if turn.reasoning:
        message["reasoning_content"] = joined(_SEPARATOR, turn.reasoning)
    if turn.calls:
        # TGI ignores the calls of a message that has content, even an empty one.
        message |= {"content": message["content"] or None, "tool_calls": turn.calls}
    if turn.call_id is not None:
        message["tool_call_id"] = turn.call_id
    return message


def _content(parts: list[Part]) -> str | list[Json]:
    if not any(isinstance(part, Image) for part in parts):
        return joined(_SEPARATOR, [_text(part) for part in parts])
    return [
        {"type": "image_url", "image_url": {"url": part.url}}
        if isinstance(part, Image)
        else {"type": "text", "text": _text(part)}
        for part in parts
    ]


def _text(part: Part) -> str:
    if isinstance(part, str):
        return part
    return attachment_note(part.kind if isinstance(part, Unreadable) else "image")
