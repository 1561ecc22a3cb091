"""Granite 3: `<|tool_call|>[{"name": …, "arguments": {…}}]`, which its templates cannot write."""

from collections.abc import Sequence

from workers.engine.tools.call_format import Marker, ToolCallFormat, list_rule, object_rule

_OPEN = "<|tool_call|>"


class Granite(ToolCallFormat):
    signature = _OPEN + '[{"name":"probe"'
    start_tag = _OPEN
    other_start_tags = ("<tool_call>",)  # Granite 3.1's habit, whatever its template asks for
    separators = (_OPEN, *other_start_tags, "</tool_call>", "[", ",", "]")

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        return object_rule(name, "arguments", arguments)

    def calls_rule(self, parallel: bool, marker: Marker) -> str:
        return list_rule(parallel)

    def write(self, calls: Sequence[str]) -> str:
        return f"{_OPEN}[{', '.join(calls)}]"
