"""Puts a chat request in the terms of Ollama, which silently ignores the fields that it lacks."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

_ABSENT = Raw(b"null")
_REASONING = re.compile(rb'"reasoning_content":')  # inside a text, the quotes would be escaped


class _Function(Struct):
    name: str


class _Named(Struct):
    """A tool, or a `tool_choice` that names one."""

    function: _Function


class _Switches(Struct):
    enable_thinking: bool | None = None
    thinking: bool | None = None


def adapt_chat(body: dict[str, Raw]) -> None:
    limit = body.pop("max_completion_tokens", _ABSENT)
    if limit != _ABSENT:
        body["max_tokens"] = limit
    switches = _read(body.get("chat_template_kwargs", _ABSENT), _Switches)
    if switches and False in (switches.enable_thinking, switches.thinking):
        body["reasoning_effort"] = Raw(b'"none"')
    if _REASONING.search(body["messages"]):
        body["messages"] = Raw(_REASONING.sub(b'"reasoning":', body["messages"]))
    choice = _read(body.get("tool_choice", _ABSENT), str | _Named)
    if choice == "none":
        body.pop("tools", None)
    elif isinstance(choice, _Named):
        tools = _read(body.get("tools", _ABSENT), list[Raw]) or []
        body["tools"] = Raw(msgspec.json.encode([t for t in tools if _read(t, _Named) == choice]))


def _read(value: Raw, schema: Any) -> Any:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):  # Ollama judges any other value
        return msgspec.json.decode(value, type=schema)
    return None
