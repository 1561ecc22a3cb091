"""Write the grammar of a whole reply in llguidance's Lark: a thought, then JSON, calls or text."""

import json

from workers.engine.grammar.schemas import Schema, arguments_term, check_size, reply_term
from workers.engine.text.reasoning import Stage, ThoughtTags
from workers.engine.tools.form import Form, Marker
from workers.engine.tools.offer import Offer

_TERMINALS = {
    "TEXT": "/(?s:.*)/",
    "NO_OBJECT": r"/\s*[^\s{](?s:.*)/",
    "GAP": r"/\n{1,2}/",
}


class Rules:
    """What is fixed for a model."""

    def __init__(self, form: Form, tags: ThoughtTags | None, marker: Marker) -> None:
        """`tags` is None for a model that does not reason."""
        self._form = form
        self._tags = tags
        self._marker = marker

    def write(self, schema: Schema | None, offer: Offer | None, stage: Stage) -> str:
        rules = {"start": f"{self._thought(stage)} answer", **_TERMINALS}
        answers = []
        if schema is not None and not (offer and offer.required):
            check_size([schema], "response_format")
            rules["json"] = reply_term(schema)
            answers.append("json")
        if offer:
            forced = offer.required or schema is not None
            rules |= self._calls(offer, forced)
            answers.append(self._only_calls() if forced else self._text_or_calls())
        rules["answer"] = " | ".join(answers)
        if self._tags:
            rules |= self._text_up_to("thought", self._tags.close)
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def _thought(self, stage: Stage) -> str:
        if self._tags is None or stage == "after":
            return ""
        if stage == "inside":
            return "thought GAP?"
        return f"({self._marker(self._tags.open)} thought GAP?)?"

    def _only_calls(self) -> str:
        return f"{self._marker(self._form.opener)}{'?' if self._form.opener_optional else ''} calls"

    def _text_or_calls(self) -> str:
        if self._form.opener_optional:
            return f"NO_OBJECT | {self._only_calls()}"
        return "TEXT | preamble calls"

    def _calls(self, offer: Offer, forced: bool) -> dict[str, str]:
        """Where the model is free not to call, only a strict tool is held to its schema."""
        form, marker = self._form, self._marker
        schemas = [tool.parameters if forced or tool.strict else {} for tool in offer.tools]
        check_size(schemas, "tools")
        rules, calls = self._text_up_to("preamble", form.opener), []
        for number, (tool, schema) in enumerate(zip(offer.tools, schemas, strict=True)):
            rules[f"arguments_{number}"] = arguments_term(schema, lenient=not tool.strict)
            calls.append(form.call_rule(tool.name, f"arguments_{number}", marker))
        return rules | {"call": " | ".join(calls), "calls": form.calls_rule(offer.several, marker)}

    def _text_up_to(self, name: str, end: str) -> dict[str, str]:
        """Text cannot hold a special token, but must be told to stop at a marker that is text."""
        term = self._marker(end)
        return {f"{name}[lazy]" if term == json.dumps(end) else name: f"TEXT {term}"}
