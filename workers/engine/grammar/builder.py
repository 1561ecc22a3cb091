"""Write the grammar of a whole reply in llguidance's Lark: reasoning, then JSON, calls or text."""

import json

from workers.engine.grammar.schemas import Schema, arguments_term, check_size, reply_term
from workers.engine.grammar.xml_rules import SHARED_RULES, xml_arguments_rule
from workers.engine.text.reasoning import ReasoningStage, ReasoningTags
from workers.engine.tools.allowed_tools import AllowedTools
from workers.engine.tools.call_format import Marker, ToolCallFormat

_TERMINALS = {
    "TEXT": "/(?s:.*)/",
    "NO_OBJECT": r"/\s*[^\s{](?s:.*)/",
    "GAP": r"/\n{1,2}/",
}


class GrammarBuilder:
    """Writes grammars with one model's reasoning tags and tool call format."""

    def __init__(
        self, call_format: ToolCallFormat, tags: ReasoningTags | None, marker: Marker
    ) -> None:
        """`tags` is None for a model that does not reason."""
        self._format = call_format
        self._tags = tags
        self._marker = marker

    def write(
        self, schema: Schema | None, allowed: AllowedTools | None, stage: ReasoningStage
    ) -> str:
        rules = {"start": f"{self._reasoning(stage)} answer", **_TERMINALS}
        answers = []
        if schema is not None and not (allowed and allowed.required):
            check_size([schema], "response_format")
            rules["json"] = reply_term(schema)
            answers.append("json")
        if allowed:
            forced = allowed.required or schema is not None
            rules |= self._calls(allowed, forced)
            answers.append(self._only_calls() if forced else self._text_or_calls())
        rules["answer"] = " | ".join(answers)
        if self._tags:
            rules |= self._text_up_to("thought", self._tags.close)
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def _reasoning(self, stage: ReasoningStage) -> str:
        if self._tags is None or stage == "after":
            return ""
        if stage == "inside":
            return "thought GAP?"
        return f"({self._marker(self._tags.open)} thought GAP?)?"

    def _only_calls(self) -> str:
        optional = "?" if self._format.start_tag_optional else ""
        return f"{self._marker(self._format.start_tag)}{optional} calls"

    def _text_or_calls(self) -> str:
        if self._format.start_tag_optional:
            return f"NO_OBJECT | {self._only_calls()}"
        preambles = " | ".join(f"preamble_{n}" for n in range(len(self._format.start_tags)))
        return f"TEXT | ({preambles}) calls"

    def _calls(self, allowed: AllowedTools, forced: bool) -> dict[str, str]:
        """Where the model is free not to call, only a strict tool is held to its schema."""
        call_format, marker = self._format, self._marker
        schemas = [tool.parameters if forced or tool.strict else {} for tool in allowed.tools]
        check_size(schemas, "tools")
        rules: dict[str, str] = {}
        calls = []
        for number, start_tag in enumerate(call_format.start_tags):
            rules |= self._text_up_to(f"preamble_{number}", start_tag)
        arguments_rule = arguments_term
        if call_format.has_xml_arguments:
            rules, arguments_rule = rules | SHARED_RULES, xml_arguments_rule
        for number, (tool, schema) in enumerate(zip(allowed.tools, schemas, strict=True)):
            rules[f"arguments_{number}"] = arguments_rule(schema, lenient=not tool.strict)
            calls.append(call_format.call_rule(tool.name, f"arguments_{number}", marker))
        return rules | {
            "call": " | ".join(calls),
            "calls": call_format.calls_rule(allowed.parallel, marker),
        }

    def _text_up_to(self, name: str, end: str) -> dict[str, str]:
        """A rule for text up to `end`. It must be lazy unless `end` is a special token."""
        term = self._marker(end)
        return {f"{name}[lazy]" if term == json.dumps(end) else name: f"TEXT {term}"}
