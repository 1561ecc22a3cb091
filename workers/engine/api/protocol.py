"""Parse and check the body of a chat or completion request."""

import codecs
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field

from bus.engine import DIRECTIVE_FIELD, CacheDirective
from workers.engine.api.unsupported import UNSUPPORTED
from workers.engine.errors import RequestError
from workers.engine.grammar.schemas import Schema
from workers.engine.text.template import Message
from workers.engine.text.vocabulary import GenerationDefaults
from workers.engine.tools.allowed_tools import MAX_TOOLS, AllowedTools, allowed_tools

MAX_BODY_BYTES = 64 << 20
MAX_FIELD_BYTES = 2 << 20  # for each field other than the prompt's
MAX_MESSAGES = 20_000
MAX_CHOICES = 16

_Stop = Annotated[str, Meta(max_length=1_000)]
_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
_Count = Annotated[int, Meta(ge=1)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Biases = Annotated[dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1_024)]

_PROMPT_FIELDS = ("messages", "tools", "documents", "prompt")
# Finds lone surrogates. Escaped backslashes and valid pairs match only so as to be skipped.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp's clients put it


class BaseRequest(GenerationDefaults, kw_only=True):
    """The fields of both APIs. Unknown fields are ignored, and null means the default."""

    model: Annotated[str, Meta(max_length=1_000)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    seed: int | None = None
    logit_bias: _Biases | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[_TokenId], Meta(max_length=1_024)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    ignore_eos: bool | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    directive: CacheDirective | None = field(default=None, name=DIRECTIVE_FIELD)

    def __post_init__(self) -> None:
        marks = self.directive.marks if self.directive else ()
        if not all(-(2**63) <= mark.hash < 2**63 for mark in marks):
            raise ValueError(f"each hash in {DIRECTIVE_FIELD} must be a signed 64-bit number")
        if self.best_of not in (None, self.n or 1):
            raise RequestError.unsupported("a 'best_of' other than 'n'", "best_of")

    def num_top_logprobs(self) -> int | None:
        """How many top tokens to list per position, or None for no log probabilities."""
        return None

    def allowed_tools(self) -> AllowedTools | None:
        return None

    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    def schema(self) -> Schema | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        given = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if given is None and wanted.type == "json_schema":
            message = "A 'response_format' of type json_schema needs json_schema.schema."
            raise RequestError(message, param="response_format")
        return {"type": "object"} if given is None else given


class ChatRequest(BaseRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.echo:
            raise RequestError.unsupported("'echo' in a chat", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs': true.", param="top_logprobs")

    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None

    def allowed_tools(self) -> AllowedTools | None:
        return allowed_tools(self.tools or (), self.tool_choice, self.parallel_tool_calls)

    def template_variables(self) -> dict[str, Any]:
        variables = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        variables |= self.chat_template_kwargs or {}
        names = "reasoning_effort", "documents", "add_generation_prompt", "continue_final_message"
        own = {name: value for name in names if (value := getattr(self, name)) is not None}
        return {**variables, **own, "tools": self.tools or None}


class CompletionRequest(BaseRequest, kw_only=True):
    prompt: str | list[_TokenId | str | list[_TokenId]]
    logprobs: _TopLogprobs | bool | None = None
    tools: list[Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_tokens = self.max_tokens or 16
        if self.tools:
            raise RequestError.unsupported("'tools' outside a chat", "tools")
        if self.echo and self.num_top_logprobs() is not None:
            what = "'echo' beside 'logprobs', which asks for the prompt's log probabilities"
            raise RequestError.unsupported(what, "echo")

    def num_top_logprobs(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    def only_prompt(self) -> str | list[int]:
        match self.prompt:
            case str(prompt) | [str(prompt)]:
                return prompt
            case [list(tokens)]:
                return tokens
        tokens = [each for each in self.prompt if isinstance(each, int)]
        if len(tokens) < len(self.prompt):
            raise RequestError.unsupported("several prompts in one request", "prompt")
        return tokens


R = TypeVar("R", bound=BaseRequest)


def parse(body: bytes, kind: type[R], refuse_oversize: Callable[[memoryview, str], None]) -> R:
    """Decodes a body. Decoding holds the GIL, so each field's size is checked first."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return _parse(body, kind, refuse_oversize)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError):
                raise
        # Half an emoji, cut by a client that counts in UTF-16, is valid JSON but not valid text.
        repaired = _SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)
        return _parse(repaired, kind, refuse_oversize)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if named := re.search(r"(?:`\$\.|field `)(\w+)", str(error)):
            raise RequestError(f"Invalid '{named[1]}': {error}.", param=named[1]) from None
        raise RequestError(f"The body must be a valid JSON object: {error}.") from None


def _parse(body: bytes, kind: type[R], refuse_oversize: Callable[[memoryview, str], None]) -> R:
    for name, raw in msgspec.json.decode(body, type=dict[str, Raw]).items():
        if name in _PROMPT_FIELDS:
            refuse_oversize(memoryview(raw), name)
        elif len(raw) > MAX_FIELD_BYTES:
            message = f"'{name[:50]}' is over {MAX_FIELD_BYTES >> 20} MB; send less."
            raise RequestError(message, param=name[:50])
        elif name in UNSUPPORTED and msgspec.json.decode(raw) not in (None, *UNSUPPORTED[name]):
            raise RequestError.unsupported(f"this value of '{name}'", name)
    return msgspec.json.decode(body, type=kind)
