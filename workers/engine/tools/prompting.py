"""Get tools, earlier calls and their results into a prompt, whatever the chat template knows.

What a template cannot write is written for it, in the Hermes format. Each message is rewritten by
itself, so a turn's prompt extends the last turn's.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from workers.engine.text.roles import SYSTEM_ROLES, Roles
from workers.engine.text.template import ChatTemplate, Message
from workers.engine.tools import FORMATS
from workers.engine.tools.hermes import CLOSE, OPEN, Hermes

_INSTRUCTIONS = f"""\
You can call these functions:
<tools>
%s
</tools>

To call one, write its name and its arguments as JSON, like this:
{OPEN}
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
{CLOSE}
Its result will come back inside <tool_response></tool_response>."""

_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
_HISTORY: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "!", "tool_call_id": _CALL["id"]},
]
_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
_TOOL = {"name": "listed_tool", "description": "A tool.", "parameters": _SCHEMA}


class ToolTemplate:
    """Renders tools and calls with one template, whose abilities it learns from probes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._roles = Roles(template)
        tools = [{"type": "function", "function": _TOOL}]
        listing = template.probe([_QUESTION], tools=tools)
        history = template.probe(_HISTORY, tools=tools)
        own = next(
            (call_format for call_format in FORMATS if call_format.signature in history), None
        )
        foreign = own is None and "probe" in history  # a format that we cannot parse
        self.call_format = own or Hermes()
        self._writes_calls = own is not None
        self._lists_tools = "listed_tool" in listing and not foreign

    def inline_calls(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The same number of messages, with what the template would drop put in their texts."""
        return messages if self._writes_calls else [_with_inline_calls(each) for each in messages]

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Renders messages that came from `inline_calls`."""
        messages = (
            self.call_format.replay(messages) if self._writes_calls else _as_user_turns(messages)
        )
        tools = variables.get("tools")
        if tools and not self._lists_tools:
            messages, variables = _with_instructions(tools, messages), {**variables, "tools": None}
        return self._template.render(self._roles.fit(messages), variables)


def _with_instructions(tools: Sequence[object], messages: Sequence[Message]) -> list[Message]:
    instructions = _INSTRUCTIONS % "\n".join(map(_json, tools))
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _with_inline_calls(message: Message) -> Message:
    text = message["content"]
    if message["role"] == "tool":
        return {"role": "tool", "content": f"<tool_response>\n{text}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = [f"{OPEN}\n{_json(call['function'])}\n{CLOSE}" for call in message["tool_calls"]]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join([text, *calls] if text else calls)}


def _as_user_turns(messages: Sequence[Message]) -> list[Message]:
    """Results in a row make one turn, since some templates insist that roles alternate."""
    turns: list[Message] = []
    for role, run in groupby(messages, itemgetter("role")):
        if role == "tool":
            turns.append({"role": "user", "content": "\n".join(each["content"] for each in run)})
        else:
            turns += run
    return turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
