"""Render a model's own chat template in a sandbox, as transformers would."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workers.engine.errors import RequestError

Message = dict[str, Any]  # its "content" is always a string

_CUT = "\ufdd2"  # a noncharacter, which no template writes


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], tool_use: str | None = None
    ) -> None:
        """`tool_use` is the source of a second template, for requests that have tools."""
        self.source = source + (tool_use or "")  # only to search for the names that they use
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, **special_tokens}
        self._default = _Compiled(environment, source)
        self._tool_use = self._default if tool_use is None else _Compiled(environment, tool_use)
        self.reads_clock = "strftime_now" in self.source

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt, up to where the reply begins: in a new message, or in the last one."""
        if not variables.get("continue_final_message"):
            return self._render(messages, variables)
        if variables.get("add_generation_prompt"):
            raise RequestError(
                "Set 'continue_final_message' or 'add_generation_prompt', not both.",
                param="continue_final_message",
            )
        # The space after the cut shows whether the template trims the text.
        last = messages[-1] | {"content": f"{messages[-1]['content']}{_CUT} "}
        whole = self._render([*messages[:-1], last], {**variables, "add_generation_prompt": False})
        prompt, cut, rest = whole.rpartition(_CUT)
        if not cut:
            raise RequestError(
                "The model's chat template leaves out the last message, so it cannot be continued.",
                param="continue_final_message",
            )
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def probe(self, messages: Sequence[Message], **variables: Any) -> str:
        """Renders a probe, without white space. Empty if the template refuses it."""
        try:
            return "".join(self._render(messages, variables).split())
        except RequestError:
            return ""

    def header_of(self, prompt: str, variables: Mapping[str, Any]) -> str:
        """The end of `prompt` that only opens the reply, such as `<|im_start|>assistant`."""
        question = [{"role": "user", "content": "?"}]
        if variables.get("continue_final_message"):
            return ""
        try:
            bare = self._render(question, {**variables, "add_generation_prompt": False})
            header = self._render(question, variables).removeprefix(bare)
        except RequestError:
            return ""
        return header if prompt.endswith(header) else ""

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        compiled = self._tool_use if variables.get("tools") else self._default
        if not compiled.knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return compiled.template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise RequestError(
                f"The model's chat template refused these messages: {str(error)[:500]}",
                param="messages",
            ) from error


class _Compiled:
    def __init__(self, environment: ImmutableSandboxedEnvironment, source: str) -> None:
        if "{%" not in source and "{{" not in source:  # every prompt would be the same
            raise _BrokenTemplate(f"it holds no Jinja, only {source!r:.60}", 1)
        try:
            self.template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise _BrokenTemplate(str(error.message), error.lineno) from error
        self.knows_developer = "'developer'" in source or '"developer"' in source


class _BrokenTemplate(TemplateSyntaxError):
    """A syntax error that names its line. Jinja gives the line only in a traceback."""

    def __str__(self) -> str:
        return f"line {self.lineno}: {self.message}"


class _GenerationTag(Extension):
    """`{% generation %}` tells trainers which text is the assistant's. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
