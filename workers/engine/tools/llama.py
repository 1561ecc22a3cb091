"""Llama 3: a reply that is `{"name": …, "parameters": {…}}`, perhaps after `<|python_tag|>`."""

from collections.abc import Sequence

from workers.engine.text.template import Message
from workers.engine.tools.call_format import Marker, ToolCallFormat, object_rule


class Llama(ToolCallFormat):
    signature = '{"name":"probe","parameters":{"x":1}}'
    start_tag = "<|python_tag|>"
    start_tag_optional = True
    separators = (start_tag, ";")

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        return object_rule(name, "parameters", arguments)

    def calls_rule(self, parallel: bool, marker: Marker) -> str:
        return 'call ("; " call)*' if parallel else "call"

    def replay(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The template refuses a message with several calls, so each gets its own."""
        replayed = []
        for message in messages:
            calls = message.get("tool_calls", ())
            replayed.append(message | {"tool_calls": calls[:1]} if calls else message)
            replayed += [message | {"content": "", "tool_calls": [call]} for call in calls[1:]]
        return replayed
