"""Reads the `system` and `messages` of a Messages request into a conversation."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.apis.conversation import Conversation, Image, Json, Part, Unreadable, as_arguments
from gateway.apis.messages.tools import added_tool
from gateway.apis.plain_text import as_text
from gateway.apis.tool_set import ToolSet
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read
from gateway.prompt.json_limits import joined
from gateway.prompt.messages import MAX_MESSAGES, STATIC_ROLES

_CONTENT = str | list[dict[str, Any]]
_NEEDS = {"tool_use": "`id` and `name`", "tool_result": "`tool_use_id`"}


class _Message(Struct, gc=False):
    role: str
    content: _CONTENT = ""


_MESSAGES = Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]


def read_history(fields: Fields, tool_set: ToolSet) -> Conversation:
    """Also loads the tools that the history adds."""
    reader = _Reader(tool_set)
    reader.add(_Message("system", read(fields, "system", _CONTENT) or ""))
    messages: list[_Message] = read(fields, "messages", _MESSAGES) or []
    for number, message in enumerate(messages, start=1):
        reader.add(message, is_new=number == len(messages))
    if not messages or reader.conversation.is_empty:
        raise BadRequest("`messages` is required: a list of at least one message.", "messages")
    return reader.conversation


class _Reader:
    def __init__(self, tool_set: ToolSet) -> None:
        self.conversation = Conversation()
        self._tool_set = tool_set

    def add(self, message: _Message, is_new: bool = False) -> None:
        """A malformed block is refused only in a new message. Later on, it is shown as text."""
        conversation, parts = self.conversation, []
        for block in self._blocks(message.content):
            match message.role, block:
                case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                    arguments = as_arguments(block.get("input") or {})
                    conversation.call(call_id, *self._tool_set.as_called(name, arguments))
                case "assistant", {"type": "thinking", "thinking": str(text)}:
                    conversation.reasoning(text)
                case _, {"type": "tool_result", "tool_use_id": str(call_id)}:
                    failure: list[Part] = ["The tool failed."] if block.get("is_error") else []
                    conversation.result(call_id, [*failure, *self._parts(block.get("content"))])
                case _, {"type": "tool_use" | "tool_result" as kind} if is_new:
                    cause = f"A {kind} in `messages` needs {_NEEDS[kind]}, and the right `role`."
                    raise BadRequest(cause, "messages")
                case _:
                    parts += self._parts_of(block)
        if message.role == "assistant":
            conversation.assistant(parts)
        elif message.role in STATIC_ROLES:
            conversation.system(parts)
        elif is_new and message.role != "user":
            raise BadRequest("A message's `role` is `user`, `assistant` or `system`.", "messages")
        elif parts or not message.content:
            conversation.user(parts)

    def _blocks(self, content: object) -> list[Json]:
        values = content if isinstance(content, list) else [content] if content else []
        self.conversation.count_parts(len(values))
        return [
            value if isinstance(value, dict) and "type" in value else _text_block(value)
            for value in values
        ]

    def _parts(self, content: object) -> Iterator[Part]:
        for block in self._blocks(content):
            yield from self._parts_of(block)

    def _parts_of(self, block: Json) -> list[Part]:
        title = str(block.get("title") or "")
        match block:
            case {"type": "text", "text": str(text)}:
                return [text]
            case {"type": "image", "source": {"type": "base64", "data": str(data)} as source}:
                media_type = source.get("media_type", "image/png")
                return [Image(joined(",", [f"data:{media_type};base64", data]))]
            case {"type": "image", "source": {"url": str(url)}}:
                return [Image(url)]
            case {"type": "document", "source": {"type": "text" | "content"} as source}:
                return [title, *self._parts(source.get("data") or source.get("content"))]
            case {"type": "image" | "document" | "container_upload" as kind}:
                return [Unreadable(kind)]
            case {"type": "search_result", "source": str(origin)}:
                return [f"{title} ({origin})", *self._parts(block.get("content"))]
            case {"type": "compaction"}:
                return [*self._parts(block.get("content")), *self._parts(block.get("tool_changes"))]
            case {"type": "redacted_thinking"}:
                return []
        return [self._text_of(block)]

    def _text_of(self, block: Json) -> str:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                return self._tool_set.load_by_name(name)
            case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                return added_tool(self._tool_set, definition)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return self._tool_set.unload(name)
        return as_text(block)


def _text_block(value: object) -> Json:
    return {"type": "text", "text": value if isinstance(value, str) else as_arguments(value)}
