"""Give OpenAI's messages the one shape that chat templates expect."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from workers.engine.errors import RequestError
from workers.engine.text.template import Message


def normalize_messages(messages: Sequence[Message]) -> list[Message]:
    """Returns messages whose content is a string, with no nulls and with decoded arguments."""
    return [_normalized(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _normalized(message: Message, where: str) -> Message:
    if not isinstance(message.get("role"), str):
        raise RequestError(f"{where} needs a 'role'.", param=f"{where}.role")
    normalized = {name: value for name, value in message.items() if value is not None}
    if "function_call" in normalized:
        raise RequestError.unsupported("'function_call', which 'tool_calls' replaced", where)
    normalized["content"] = _text(normalized.get("content", ""), f"{where}.content")
    if "reasoning" in normalized:
        normalized.setdefault("reasoning_content", normalized["reasoning"])
    if calls := normalized.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise RequestError(f"{where}.tool_calls must be a list.", param=f"{where}.tool_calls")
        normalized["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    return normalized


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string, null or a list of parts.", param=where)
    return "".join(_part_text(part, where) for part in content)


def _part_text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError.unsupported(f"content of type '{kind[:50]}'", where)
    raise RequestError(f"Each part of {where} needs a 'type' and its 'text'.", param=where)


def _call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(msgspec.DecodeError, RecursionError):  # then it stays as written
                    arguments = msgspec.json.decode(arguments)
            return {**call, "function": {"name": name, "arguments": arguments}}
    raise RequestError(f"Each of {where} needs a 'function' with a 'name'.", param=where)
