"""Hermes and Qwen: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, once for each call."""

from collections.abc import Sequence

from workers.engine.tools.call_format import Marker, ToolCallFormat, object_rule

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolCallFormat):
    signature = OPEN + '{"name":"probe"'
    start_tag = OPEN
    separators = (OPEN, CLOSE)

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        return rf'"\n" {object_rule(name, "arguments", arguments)} "\n" {marker(CLOSE)}'

    def calls_rule(self, parallel: bool, marker: Marker) -> str:
        return rf'call ("\n" {marker(OPEN)} call)*' if parallel else "call"

    def write(self, calls: Sequence[str]) -> str:
        """Calls, each given as a JSON object, for a template that cannot write them."""
        return "\n".join(f"{OPEN}\n{call}\n{CLOSE}" for call in calls)
