"""Puts a chat request in the terms of TGI, which ignores the calls of a message that has text."""

import msgspec
from msgspec import Raw


def adapt_chat(body: dict[str, Raw]) -> None:
    """TGI shows a message's calls to the model as JSON text, so they join the message's own."""
    messages = msgspec.json.decode(body["messages"], type=list[dict[str, Raw]])
    for message in messages:
        calls = bytes(message.get("tool_calls", b""))
        if b"{" in calls and bytes(message.get("content", b"")).startswith(b'"'):
            text = msgspec.json.decode(message["content"], type=str)
            shown = msgspec.json.format(message.pop("tool_calls"), indent=-1).decode()
            message["content"] = Raw(msgspec.json.encode(f"{text}\n{shown}".lstrip()))
    body["messages"] = Raw(msgspec.json.encode(messages))
