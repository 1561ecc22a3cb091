"""Give OpenAI's messages the one shape that chat templates expect.

A client sends its history again on every turn, so refusing any of it would end the conversation.
What a text model cannot read is therefore replaced, and always in the same way.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from workers.engine.errors import RequestError
from workers.engine.text.template import Message

_TEXT_FIELDS = ("text", "refusal", "thinking")


def normalize_messages(messages: Sequence[Message]) -> list[Message]:
    """Returns messages whose content is a string, with no nulls and with decoded arguments."""
    normalized = [_normalized(message, f"messages[{i}]") for i, message in enumerate(messages)]
    # Clients put a tool's images in a user message after its result, so that one is history too.
    if not any(message["role"] == "tool" for message in normalized[-2:]):
        _refuse_attachments(messages[-1], f"messages[{len(messages) - 1}].content")
    return normalized


def _refuse_attachments(question: Message, where: str) -> None:
    """The question is no history yet, and its answer depends on what it attaches."""
    content = question.get("content") if question["role"] == "user" else None
    for part in content if isinstance(content, list) else ():
        if _part_text(part) is None:
            raise RequestError.unsupported(f"content of type '{_part_type(part)}'", where)


def _normalized(message: Message, where: str) -> Message:
    if not isinstance(message.get("role"), str):
        raise RequestError(f"{where} needs a 'role'.", param=f"{where}.role")
    normalized = {name: value for name, value in message.items() if value is not None}
    normalized["content"] = _text(normalized.get("content", ""), f"{where}.content")
    if "reasoning" in normalized:
        normalized.setdefault("reasoning_content", normalized["reasoning"])
    # `function` and `function_call` are OpenAI's older names for a result and a call.
    if normalized["role"] == "function":
        normalized["role"] = "tool"
    if function := normalized.pop("function_call", None):
        normalized.setdefault("tool_calls", [{"function": function}])
    if calls := normalized.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            param = f"{where}.tool_calls"
            raise RequestError(f"{param} must be a list of objects.", param=param)
        normalized["tool_calls"] = [_call(call) for call in calls]
    return normalized


def _text(content: object, where: str) -> str:
    """Joins the parts as vLLM does: with line breaks, and without the empty ones."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string, null or a list of parts.", param=where)
    texts = []
    for part in content:
        text = _part_text(part)
        if text is None:
            texts.append(f"[{_part_type(part)} omitted: this model reads only text]")
        elif text:
            texts.append(text)
    return "\n".join(texts)


def _part_text(part: object) -> str | None:
    """A part's text, whatever its type is called. None for an attachment, such as an image."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    texts = (part[name] for name in _TEXT_FIELDS if isinstance(part.get(name), str))
    return next(texts, "" if part.get("type") == "text" else None)


def _part_type(part: object) -> str:
    return str(part.get("type", "unknown"))[:50] if isinstance(part, dict) else "unknown"


def _call(call: dict[str, Any]) -> dict[str, Any]:
    match call:
        case {"function": dict(function)}:
            name, arguments = function.get("name"), _arguments(function.get("arguments"))
        case {"custom": dict(custom)}:
            name, arguments = custom.get("name"), {"input": custom.get("input")}
        case _:
            name, arguments = call.get("type"), {}
    return call | {
        "type": "function",
        "function": {"name": str(name or ""), "arguments": arguments},
    }


def _arguments(arguments: object) -> dict[str, Any]:
    """Templates need an object. As in vLLM, arguments that were cut short become an empty one."""
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    return arguments if isinstance(arguments, dict) else {}
