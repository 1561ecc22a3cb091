"""Get tools, earlier calls and their results into a prompt, whatever the chat template knows.

What a template cannot write is written for it, in the Hermes form. Each message is rewritten by
itself, so a turn's prompt extends the last turn's.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from workers.engine.text.roles import SYSTEM_ROLES, Roles
from workers.engine.text.template import ChatTemplate, Message
from workers.engine.tools import FORMS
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
    """Learns what the template can do by trying it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._roles = Roles(template)
        tools = [{"type": "function", "function": _TOOL}]
        listing = template.trial([_QUESTION], tools=tools)
        history = template.trial(_HISTORY, tools=tools)
        own = next((form for form in FORMS if form.telltale in history), None)
        foreign = own is None and "probe" in history  # it would teach calls that no form reads
        self.form = own or Hermes()
        self._writes_calls = own is not None
        self._lists_tools = "listed_tool" in listing and not foreign

    def spell_out(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The same number of messages, with what the template would drop put in their texts."""
        return messages if self._writes_calls else [_spelled_out(each) for each in messages]

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Takes messages from `spell_out`."""
        messages = self.form.replay(messages) if self._writes_calls else _as_user_turns(messages)
        if (tools := variables.get("tools")) and not self._lists_tools:
            messages, variables = _offering(tools, messages), {**variables, "tools": None}
        return self._template.render(self._roles.fit(messages), variables)


def _offering(tools: Sequence[object], messages: Sequence[Message]) -> list[Message]:
    offer = _INSTRUCTIONS % "\n".join(map(_json, tools))
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
    return [{"role": "system", "content": offer}, *messages]


def _spelled_out(message: Message) -> Message:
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
