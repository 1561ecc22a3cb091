"""Reads the `instructions` and `input` of a Responses request into a conversation."""

from collections.abc import Iterator

from gateway.apis.conversation import Conversation, Image, Json, Part, Unreadable, as_arguments
from gateway.apis.plain_text import as_text, is_opaque
from gateway.apis.responses.tools import TOOL_SEARCH, added_tools, wrap_input
from gateway.apis.tool_set import ClientTool, ToolSet
from gateway.errors import BadRequest

_ATTACHMENTS = ("input_image", "input_file", "input_audio", "input_video")
_NEEDS = {
    "message": "`role`, which is `user`, `assistant`, `system` or `developer`, and `content`",
    "function_call": "`call_id`, `name` and `arguments`",
    "custom_tool_call": "`call_id`, `name` and `input`",
    "function_call_output": "`call_id`",
    "custom_tool_call_output": "`call_id`",
}
_COMPACTED = "[The earlier conversation was summarised in a form that cannot be shown.]"


def read_history(instructions: str, items: list[Json], tool_set: ToolSet) -> Conversation:
    """Also loads the tools that the history adds."""
    reader = _Reader(tool_set)
    reader.conversation.system([instructions])
    for number, item in enumerate(items, start=1):
        kind = str(item.get("type") or "message")
        if not (reader.add_message(kind, item) or reader.add_tool_item(kind, item)):
            # A malformed item is refused only when it is new. Later on, it is shown as text.
            if number == len(items) and kind in _NEEDS:
                raise BadRequest(f"The last {kind} of `input` needs {_NEEDS[kind]}.", "input")
            reader.add_other(kind, item)
    return reader.conversation


class _Reader:
    def __init__(self, tool_set: ToolSet) -> None:
        self.conversation = Conversation()
        self._tool_set = tool_set

    def add_message(self, kind: str, item: Json) -> bool:
        conversation = self.conversation
        match kind, item:
            case "message", {"role": "user", "content": str() | list() as content}:
                conversation.user(self._parts(content))
            case "message", {"role": "assistant"}:
                conversation.assistant(self._parts(item.get("content")))
            case "message", {"role": "system" | "developer"}:
                conversation.system(self._parts(item.get("content")))
            case "agent_message", _:
                heading = f"[A message from {item.get('author') or 'another agent'}]"
                conversation.user([heading, *self._parts(item.get("content"))])
            case "reasoning", _:
                for part in self._parts(item.get("content") or item.get("summary")):
                    conversation.reasoning(part if isinstance(part, str) else "")
            case _:
                return False
        return True

    def add_tool_item(self, kind: str, item: Json) -> bool:
        conversation = self.conversation
        match kind, item:
            case "function_call", {"call_id": str(), "name": str(name), "arguments": arguments}:
                self._add_call(item, name, arguments)
            case "custom_tool_call", {"call_id": str(), "name": str(name), "input": str(text)}:
                self._add_call(item, name, wrap_input(text))
            case "tool_search_call", {"call_id": str()}:
                self._add_call(item, TOOL_SEARCH.name, item.get("arguments") or {})
            case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id)}:
                conversation.result(call_id, self._parts(item.get("output")))
            case "function_call_output", {"name": str(name)}:
                conversation.user([f"[Output of {name}]", *self._parts(item.get("output"))])
            case "tool_search_output", {"call_id": str(call_id), "tools": tools}:
                found = added_tools(self._tool_set, tools)
                conversation.result(call_id, [found or "No tool was found."])
            case "tool_search_output" | "additional_tools", {"tools": tools}:
                conversation.context(added_tools(self._tool_set, tools))
            case _:
                return False
        return True

    def add_other(self, kind: str, item: Json) -> None:
        if kind == "configuration_update":
            self.conversation.context("\n".join(self._tool_changes(item.get("tools"))))
        elif kind == "compaction":
            self.conversation.context(as_text(item) or _COMPACTED)
        elif kind.endswith("_call") or item.get("role") == "assistant":
            self.conversation.assistant([as_text(item)])
        else:
            self.conversation.context(as_text(item))

    def _add_call(self, item: Json, name: str, arguments: object) -> None:
        name = ClientTool(name, str(item.get("namespace") or "")).function_name
        text = arguments if isinstance(arguments, str) else as_arguments(arguments)
        self.conversation.call(item["call_id"], *self._tool_set.as_called(name, text))

    def _tool_changes(self, update: object) -> Iterator[str]:
        for change, tools in update.items() if isinstance(update, dict) else ():
            if change == "remove":
                yield as_text({"type": "These tools are no longer available", "content": tools})
            elif tools:
                yield from ["Only these tools remain available:"] if change == "replace" else ()
                yield added_tools(self._tool_set, tools)

    def _parts(self, content: object) -> list[Part]:
        values = content if isinstance(content, list) else [content] if content else []
        self.conversation.count_parts(len(values))
        return [_part(value) for value in values]


def _part(value: object) -> Part:
    match value:
        case str(text) | {"type": _, "text": str(text)} | {"type": _, "refusal": str(text)}:
            return text
        case {"type": _, "image_url": str(url) | {"url": str(url)}}:
            return Image(url)
        case {"type": str(kind)} if kind in _ATTACHMENTS:
            return Unreadable(kind)
        case {"type": "encrypted_content", "encrypted_content": str(text)} if not is_opaque(text):
            return text  # Codex passes one agent's plain words to another under this type
        case dict() if "type" in value:
            return as_text(value)
    return as_arguments(value)
