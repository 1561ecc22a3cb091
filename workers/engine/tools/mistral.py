"""Mistral: `[TOOL_CALLS][{"name": …, "arguments": {…}}]`, or later `[TOOL_CALLS]name[ARGS]{…}`."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence

from workers.engine.text.template import Message
from workers.engine.tools.call_format import Marker, ToolCallFormat, list_rule, object_rule

_OPEN = "[TOOL_CALLS]"
_ID_LENGTH = 9  # the templates refuse any other


class Mistral(ToolCallFormat):
    signature = _OPEN + '[{"name":"probe"'
    start_tag = _OPEN
    separators: tuple[str, ...] = (_OPEN, "[", ",", "]")

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        return object_rule(name, "arguments", arguments)

    def calls_rule(self, parallel: bool, marker: Marker) -> str:
        return list_rule(parallel)

    def new_id(self) -> str:
        return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]

    def replay(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [_with_short_ids(message) for message in messages]


class MistralByName(Mistral):
    signature = _OPEN + "probe"
    separators = (_OPEN, "[CALL_ID]", "[ARGS]")
    head = re.compile(r"(?P<name>[\w.:/-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")
    is_object = False

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        call_id = f"({marker('[CALL_ID]')} /[a-zA-Z0-9]{{{_ID_LENGTH}}}/)?"
        return f"{json.dumps(name)} {call_id} {marker('[ARGS]')} {arguments}"

    def calls_rule(self, parallel: bool, marker: Marker) -> str:
        return f"call ({marker(_OPEN)} call)*" if parallel else "call"


def _with_short_ids(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": _short(call.get("id"))} for call in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short(message.get("tool_call_id"))}
    return message


def _short(call_id: object) -> str:
    text = str(call_id)
    if len(text) == _ID_LENGTH and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_ID_LENGTH]
