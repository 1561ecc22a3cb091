"""Hermes and Qwen: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, once for each call."""

from workers.engine.tools.form import Form, Marker, object_rule

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Form):
    telltale = OPEN + '{"name":"probe"'
    opener = OPEN
    glue = (OPEN, CLOSE)

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        return rf'"\n" {object_rule(name, "arguments", arguments)} "\n" {marker(CLOSE)}'

    def calls_rule(self, several: bool, marker: Marker) -> str:
        return rf'call ("\n" {marker(OPEN)} call)*' if several else "call"
