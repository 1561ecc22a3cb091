"""Begins a chat prompt with a tenant's mark, so that no other tenant's prompt shares its prefix.

The mark goes wherever a chat template may begin: in the first message, in each system message,
and in the first tool's description. No message is added, since a system message of ours would
replace the model's default one. Texts are edited as JSON, and never decoded.
"""

import re
from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec import Raw, Struct

from gateway.prompt.fields import Fields, raw
from gateway.prompt.messages import STATIC_ROLES, raw_messages

_FIRST_ROLES = (*STATIC_ROLES, "user", "assistant")
# A template argument that is too short to imitate the start of another tenant's prompt.
_SWITCH = rb'(?:true|false|null|-?\d{1,9}|"[a-z]{0,16}")'
_SWITCHES = re.compile(rb'%b|\{(?:\s*"\w+"\s*:\s*%b\s*,?){0,64}\s*\}' % (_SWITCH, _SWITCH))
_NULL = Raw(b"null")


class _Speaker(Struct, gc=False):
    role: str
    name: Raw = _NULL


_SPEAKERS = msgspec.json.Decoder(list[_Speaker])
_OBJECT = msgspec.json.Decoder(Fields)


def mark_of(salt: str) -> str:
    return f"[ref {sha256(f'{salt}:mark'.encode()).hexdigest()[:10]}]\n"


def marked(fields: Fields, mark: str) -> dict[str, object]:
    """The fields of a chat request that change."""
    originals = raw_messages(fields)
    messages: list[object] = [*originals]
    for number in _marked_speakers(fields):
        messages[number] = _with_mark(originals[number], "content", mark)
    changed: dict[str, object] = {"messages": messages}
    with suppress(msgspec.DecodeError, UnicodeDecodeError, LookupError):  # it has no valid tool
        tools = msgspec.json.decode(fields["tools"], type=list[Raw])
        first = _OBJECT.decode(tools[0])
        function = _with_mark(first["function"], "description", mark)
        # Some templates print a function's keys in the order given.
        function = {"name": function["name"], "description": function["description"]} | function
        changed["tools"] = [{**first, "function": function}, *tools[1:]]
    return changed


def mark_comes_first(fields: Fields) -> bool:
    """False if a template may print the client's own text before the mark.

    With such text, a client could guess another tenant's mark one token at a time.
    """
    arguments = (fields.get(name, _NULL) for name in ("chat_template_kwargs", "reasoning_effort"))
    return all(_SWITCHES.fullmatch(memoryview(each)) for each in arguments) and all(
        speaker.role in _FIRST_ROLES and speaker.name == _NULL
        for speaker in _marked_speakers(fields).values()
    )


def _marked_speakers(fields: Fields) -> dict[int, _Speaker]:
    speakers = enumerate(_SPEAKERS.decode(fields["messages"]))
    return {number: each for number, each in speakers if not number or each.role in STATIC_ROLES}


def _with_mark(encoded: Raw, name: str, mark: str) -> Fields:
    """The object, with the mark in front of its text or list of parts `name`."""
    members = _OBJECT.decode(encoded)
    value = memoryview(members.pop(name, _NULL))
    first = bytes(value[:1])
    if first == b'"':
        members[name] = Raw(b"".join([msgspec.json.encode(mark)[:-1], value[1:]]))
    elif first == b"[" and not re.fullmatch(rb"\[\s*\]", value):
        part = msgspec.json.encode({"type": "text", "text": mark})
        members[name] = Raw(b"".join([b"[", part, b",", value[1:]]))
    else:
        members[name] = raw(mark)
    return members
