"""Get tools, earlier calls and their results into a prompt, whatever the chat template knows.

What a template cannot write is written for it: in Granite's format if the template asks the model
for that, and otherwise in Hermes'. Each message is rewritten by itself, so a turn's prompt extends
the last turn's.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from workers.engine.errors import RequestError
from workers.engine.text.roles import SYSTEM_ROLES, Roles
from workers.engine.text.template import ChatTemplate, Message
from workers.engine.tools import FORMATS
from workers.engine.tools.granite import Granite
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
_RESULT: Message = {"role": "tool", "content": "1618033988", "tool_call_id": _CALL["id"]}
_HISTORY: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    _RESULT,
]
_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
_TOOL = {"name": "listed_tool", "description": "A tool.", "parameters": _SCHEMA}


class ToolTemplate:
    """Renders tools and calls with one template, whose abilities it learns from probes.

    A model may have a second template for requests with tools, so `with_tools` says which to probe.
    """

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        tools = [{"type": "function", "function": _TOOL}] if with_tools else None
        history = template.probe(_HISTORY, tools=tools)
        own = next(
            (call_format for call_format in FORMATS if call_format.signature in history), None
        )
        foreign = own is None and "probe" in history  # a format that we cannot parse
        self._inline_format = Granite() if Granite.start_tag in history else Hermes()
        self.call_format = own or self._inline_format
        self._writes_calls = own is not None
        self._lists_tools = not foreign and "listed_tool" in template.probe(
            [_QUESTION], tools=tools
        )
        self._probe_tools = tools if self._lists_tools else None
        self._roles = Roles(template, self._probe_tools)
        stray = template.probe([_QUESTION, _RESULT], tools=self._probe_tools)
        self._takes_stray_results = _RESULT["content"] in stray

    def inline_calls(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The same number of messages, with what the template would drop put in their texts."""
        if not self._writes_calls:
            return [*map(self._with_inline_calls, messages)]
        return messages if self._takes_stray_results else self._without_stray_results(messages)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Renders messages that came from `inline_calls`."""
        turns = (
            self.call_format.replay(messages) if self._writes_calls else _as_user_turns(messages)
        )
        with suppress(RequestError):
            return self._render(turns, variables, self._roles.fit, self._lists_tools)
        # The template has a rule that no probe found. It may be one about the tools' schemas, so
        # those are listed for it too, unless its model would then write calls in the wrong format.
        inlined = [*map(self._with_inline_calls, messages)] if self._writes_calls else messages
        lists_tools = self._lists_tools and type(self.call_format) is not Hermes
        return self._render(_as_user_turns(inlined), variables, self._roles.plainest, lists_tools)

    def header_of(self, prompt: str, variables: Mapping[str, Any]) -> str:
        return self._template.header_of(prompt, {**variables, "tools": self._probe_tools})

    def _render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        fit: Callable[[Sequence[Message]], Sequence[Message]],
        lists_tools: bool,
    ) -> str:
        tools = variables.get("tools")
        if tools and not lists_tools:
            messages, variables = _with_instructions(tools, messages), {**variables, "tools": None}
        return self._template.render(fit(messages), variables)

    def _without_stray_results(self, messages: Sequence[Message]) -> list[Message]:
        """Gives the user each tool result that follows no call."""
        turns: list[Message] = []
        for message in messages:
            answers_call = turns and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1])
            is_stray = message["role"] == "tool" and not answers_call
            turns.append(
                self._with_inline_calls(message) | {"role": "user"} if is_stray else message
            )
        return turns

    def _with_inline_calls(self, message: Message) -> Message:
        text = message["content"]
        if message["role"] == "tool":
            return {"role": "tool", "content": f"<tool_response>\n{text}\n</tool_response>"}
        if "tool_calls" not in message:
            return message
        calls = self._inline_format.write(
            [_json(call["function"]) for call in message["tool_calls"]]
        )
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": f"{text}\n{calls}" if text else calls}


def _with_instructions(tools: Sequence[object], messages: Sequence[Message]) -> list[Message]:
    instructions = _INSTRUCTIONS % "\n".join(map(_json, tools))
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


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
