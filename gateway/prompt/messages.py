"""The parts of a chat request that shape its prompt, checked and in one form."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read
from gateway.prompt.json_limits import MAX_TEXT_BYTES, check_nesting, joined

MAX_MESSAGES = 20_000
STATIC_ROLES = ("system", "developer")

_TOOL_FIELDS = ("tools", "functions")
_TEMPLATE_FIELDS = (
    "chat_template",
    "chat_template_kwargs",
    "documents",
    "lora",
    "lora_path",
    "lora_request",
    "reasoning_effort",
)
_EMPTY = (b"null", b"[]", b"{}", b'""')


class Message(Struct, gc=False):
    role: str
    content: str | list[dict[str, Any] | str] | None = None
    name: Any = None
    tool_call_id: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    function_call: Any = None


_Flat = dict[str, str | int | dict[str, str] | None]


class _UsualMessage(Message, forbid_unknown_fields=True, gc=False):
    """What nearly all messages look like. Its types bound its depth, which saves a scan."""

    content: str | list[_Flat | str] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Flat] | None = None
    function_call: _Flat | None = None


_RAW_MESSAGES = msgspec.json.Decoder(list[Raw])
_USUAL_MESSAGES = msgspec.json.Decoder(list[_UsualMessage])


def raw_messages(fields: Fields) -> list[Raw]:
    """Each message as the JSON that was sent, for `decode_messages`."""
    try:
        messages = _RAW_MESSAGES.decode(fields.get("messages", b"[]"))
    except msgspec.DecodeError:
        messages = read(fields, "messages", list[Raw]) or []  # names the cause
    if not messages:
        raise BadRequest("`messages` is required: a list of at least one message.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise BadRequest(
            f"`messages` has {len(messages):,} entries, and may have {MAX_MESSAGES:,}.", "messages"
        )
    return messages


def json_array(items: Sequence[Raw]) -> bytes:
    return b"[%b]" % b",".join(items)


def decode_messages(array: bytes, fields: Fields) -> Sequence[Message]:
    """Decodes some of the messages of `fields`, and checks their nesting."""
    try:
        return _USUAL_MESSAGES.decode(array)
    except (msgspec.DecodeError, UnicodeDecodeError):
        check_nesting(array, depth=1)
    try:
        return msgspec.json.decode(array, type=list[Message])
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Decoding all of them raises an error that names the message by its place in the body.
        return read(fields, "messages", list[Message]) or []


def tools_of(fields: Fields) -> bytes:
    """The tool schemas, with their keys in the order given: templates print them so."""
    return _joined(fields, _TOOL_FIELDS)


def template_arguments_of(fields: Fields) -> bytes:
    return _joined(fields, _TEMPLATE_FIELDS)


def split_parts(parts: list[dict[str, Any] | str]) -> tuple[str, list[tuple[int, object]]]:
    """A content list's text, and its other parts, each with the offset at which it stands."""
    texts: list[str] = []
    attachments: list[tuple[int, object]] = []
    offset = 0
    for part in parts:
        text = part if isinstance(part, str) else part.get("text")
        if isinstance(text, str):
            texts.append(text)
            offset += len(text)
        else:
            attachments.append((offset, _unmarked(part)))
    return joined("", texts), attachments


def _joined(fields: Fields, names: tuple[str, ...]) -> bytes:
    if fields.keys().isdisjoint(names):
        return b""
    return b"".join(_compact(fields, name) for name in names if name in fields)


def _compact(fields: Fields, name: str) -> bytes:
    if len(fields[name]) > MAX_TEXT_BYTES:  # formatting it would pause the streams
        return bytes(fields[name])
    value = msgspec.json.format(fields[name], indent=-1)
    if b'"cache_control"' in value and isinstance(items := read(fields, name, Any), list):
        value = msgspec.json.encode([_unmarked(item) for item in items])
    return b"" if value in _EMPTY else name.encode() + value


def _unmarked(item: object) -> object:
    """Clients move `cache_control` from turn to turn, and no template prints it."""
    if not isinstance(item, dict):
        return item
    return {key: value for key, value in item.items() if key != "cache_control"}
