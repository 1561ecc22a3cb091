"""Puts a chat request in the terms of Ollama, which silently ignores the fields that it lacks."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

_ABSENT = Raw(b"null")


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
    # Inside a text, the quotes around this name would be escaped.
    body["messages"] = Raw(
        bytes(body["messages"]).replace(b'"reasoning_content":', b'"reasoning":')
    )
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
