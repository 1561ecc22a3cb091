"""Repairs a chat history, which its client sends again on every turn.

The number and order of the messages never change, so a prompt's places stay valid.
"""

import re
from collections.abc import Callable, Set

import msgspec
from msgspec import Raw, Struct

from gateway.prompt.fields import Fields, raw
from gateway.prompt.media import references_in
from gateway.prompt.messages import STATIC_ROLES, raw_messages

# Claude Code opens its system prompt with this line, and changes it with every request.
BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^[ \t]*{BILLING}.*\n?", re.MULTILINE)
_ATTACHMENTS = frozenset({"image_url", "video_url", "audio_url", "input_audio", "file"})


class _AnyObject(Struct):
    """Decoding to this checks a JSON object without building it."""


_ANY_OBJECT = msgspec.json.Decoder(_AnyObject)
_OBJECT = msgspec.json.Decoder(Fields)
_LIST = msgspec.json.Decoder(list[Raw])
_STRING = msgspec.json.Decoder(str)


def attachment_note(kind: str) -> str:
    return f"[Content of type {kind[:64]} is left out here, because it cannot be shown.]"


def without_billing(text: str) -> str:
    return _BILLING_LINE.sub("", text) if BILLING in text else text


def is_json_object(text: str) -> bool:
    try:
        _ANY_OBJECT.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def valid_arguments(text: str) -> str:
    """A tool call's arguments as a JSON object. Engines refuse a history with anything else."""
    if is_json_object(text):
        return text
    return f'{{"invalid_json": {msgspec.json.encode(text).decode()}}}' if text.strip() else "{}"


def has_invalid_arguments(calls: object) -> bool:
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"arguments": str(text)}} if not is_json_object(text):
                return True
    return False


def repaired(fields: Fields) -> Fields:
    """The request without the billing line, and with valid arguments in each tool call."""
    return {**fields, "messages": raw([_repaired_message(each) for each in raw_messages(fields)])}


def asks_about_attachment(fields: Fields) -> bool:
    """Whether the last message is a user's, with an attachment that no tool returned."""
    messages = raw_messages(fields)[-2:]
    roles = [_string(_object(message).get("role")) for message in messages]
    parts = _list(_object(messages[-1]).get("content"))
    return roles[-1] == "user" and "tool" not in roles and any(map(_attachment_kind, parts))


def without_attachments(fields: Fields, keep_newest: bool) -> Raw | None:
    """The messages with a note in place of each attachment, or None if there is none to replace.

    `keep_newest` spares the last message that has attachments.
    """
    messages, changed = raw_messages(fields), False
    for number in reversed(range(len(messages))):
        message = _object(messages[number])
        parts = _list(message.get("content"))
        if not any(map(_attachment_kind, parts)):
            continue
        if keep_newest:
            keep_newest = False
        else:
            messages[number] = raw({**message, "content": [_as_text_part(each) for each in parts]})
            changed = True
    return raw(messages) if changed else None


def without_tool_media(fields: Fields, refused: Set[str], keep_last: bool) -> Fields:
    """The request with a note in place of each part that a tool returned from a refused source.

    A translated request has a tool's images in the user message that follows the result.
    """
    messages, role = raw_messages(fields), None
    for number, encoded in enumerate(messages[:-1] if keep_last else messages):
        message = _object(encoded)
        previous_role, role = role, _string(message.get("role"))
        parts = _list(message.get("content"))
        if parts and "tool" in (role, previous_role):
            note = {"type": "text", "text": attachment_note("media URL")}
            content = [
                part if refused.isdisjoint(references_in(msgspec.json.decode(part))) else note
                for part in parts
            ]
            messages[number] = raw({**message, "content": content})
    return {**fields, "messages": raw(messages)}


def _repaired_message(encoded: Raw) -> Fields:
    message = _object(encoded)
    if _string(message.get("role")) in STATIC_ROLES:
        message = _with_text(message, "content", without_billing)
        if parts := _list(message.get("content")):
            message["content"] = raw([*filter(None, map(_part_without_billing, parts))] or "")
    if calls := _list(message.get("tool_calls")):
        message["tool_calls"] = raw([_repaired_call(call) for call in calls])
    return message


def _part_without_billing(encoded: Raw) -> object:
    """None for a part that held nothing else."""
    part = _with_text(_object(encoded), "text", without_billing)
    return None if _string(part.get("text")) == "" else part or encoded


def _repaired_call(encoded: Raw) -> object:
    call = _object(encoded)
    function = _object(call.get("function"))
    if not function:
        return encoded
    return {**call, "function": _with_text(function, "arguments", valid_arguments)}


def _with_text(fields: Fields, name: str, edit: Callable[[str], str]) -> Fields:
    text = _string(fields.get(name))
    return fields if text is None else {**fields, name: raw(edit(text))}


def _attachment_kind(part: Raw) -> str | None:
    kind = _string(_object(part).get("type"))
    return kind if kind in _ATTACHMENTS else None


def _as_text_part(part: Raw) -> object:
    kind = _attachment_kind(part)
    return {"type": "text", "text": attachment_note(kind.removesuffix("_url"))} if kind else part


def _object(value: Raw | None) -> Fields:
    return _OBJECT.decode(value) if value and _starts(value, b"{") else {}


def _list(value: Raw | None) -> list[Raw]:
    return _LIST.decode(value) if value and _starts(value, b"[") else []


def _string(value: Raw | None) -> str | None:
    return _STRING.decode(value) if value and _starts(value, b'"') else None


def _starts(value: Raw, byte: bytes) -> bool:
    return bytes(memoryview(value)[:1]) == byte
