"""Builds chat messages from another API's history, keeping the prefix of earlier turns.

No message is moved to the top, and none is changed by a later one, so cached prefixes stay valid.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from gateway.errors import BadRequest

MAX_PARTS = 50_000  # content blocks, in a whole history
MAX_TOOLS = 4096

Json = dict[str, Any]

# Claude Code opens its system prompt with this line, and changes it with every request.
_BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^[ \t]*{_BILLING}.*\n?", re.MULTILINE)
_SEPARATOR = "\n\n"


class Image(NamedTuple):
    url: str


Part = str | Image


@dataclass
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

    def system(self, parts: list[Part]) -> None:
        """A late system message becomes user text: templates move it to the top, or reject it."""
        kept = [_without_billing(part) for part in parts]
        is_late = bool(self._turns) and self._turns[-1].role != "system"
        if any(kept):
            self._turn("user" if is_late else "system").parts += kept

    def user(self, parts: list[Part]) -> None:
        self._turn("user").parts += parts

    def assistant(self, parts: list[Part]) -> None:
        self._turn("assistant").parts += parts

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments or "{}"}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)

    def result(self, call_id: str, parts: list[Part]) -> None:
        """Adds a tool result right after its call. Its images follow in a user message."""
        texts: list[Part] = [part for part in parts if isinstance(part, str)]
        position = len(self._turns)
        match self._turns[-2:]:
            case [_Turn(role="tool") | _Turn(calls=[_, *_]), _Turn(role="user")]:
                position -= 1
        self._turns.insert(position, _Turn("tool", texts, call_id=call_id))
        if images := [part for part in parts if not isinstance(part, str)]:
            self.user([*images])

    def messages(self) -> list[Json]:
        return [_message(turn) for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def check_size(count: int, limit: int, what: str) -> None:
    """Refuses an oversized request before translation, which blocks the event loop."""
    if count > limit:
        raise BadRequest(f"The request has more than {limit:,} {what}. Send fewer.")


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    """A tool in chat's shape. The schema keeps its order of keys, which templates print."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": True} if strict else function}


def without_strict(tools: list[Json]) -> list[Json] | None:
    """The tools without `strict`, or None if no tool has it."""
    functions = [tool["function"] for tool in tools]
    if not any("strict" in each for each in functions):
        return None
    return [function_tool(f["name"], f["description"], f["parameters"]) for f in functions]


def unreadable_result(kind: str) -> str:
    """A placeholder for a tool result. An error would recur on every later turn of an agent."""
    return f"[The tool gave content of type {kind}, which cannot be shown.]"


def as_arguments(value: object) -> str:
    """Encodes a tool call's arguments, with the spacing that models generate."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Decodes a tool call's arguments. Returns None unless they are a complete JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _without_billing(part: Part) -> Part:
    return _BILLING_LINE.sub("", part) if isinstance(part, str) and _BILLING in part else part


def _message(turn: _Turn) -> Json:
    message: Json = {"role": turn.role, "content": _content([part for part in turn.parts if part])}
    if turn.reasoning:
        message["reasoning_content"] = _SEPARATOR.join(turn.reasoning)
    if turn.calls:
        # TGI ignores the calls of a message that has content, even an empty one.
        message |= {"content": message["content"] or None, "tool_calls": turn.calls}
    if turn.call_id is not None:
        message["tool_call_id"] = turn.call_id
    return message


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return _SEPARATOR.join(texts)
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in parts
    ]
