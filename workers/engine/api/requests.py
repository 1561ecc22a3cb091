"""Parse and check the body of a chat or completion request."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from bus.engine import DIRECTIVE_FIELD, CacheDirective
from workers.engine.errors import RequestError
from workers.engine.sampling import Sampling
from workers.engine.text.template import Message

MAX_BODY_BYTES = 64 << 20
MAX_MESSAGES = 20_000

# Fields that would change the reply but are not built, with the values at which they do nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "modalities": (["text"],),
    "audio": (),
    "echo": (False,),
    "suffix": ("",),
    "chat_template": (),
}

_Share = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(max_length=1_000)]
_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]

# An escaped backslash or a whole pair is matched only to be stepped over.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


class StreamOptions(Struct):
    include_usage: bool | None = None


class Request(Struct, kw_only=True):
    """What both APIs share. Unknown fields are ignored, and null means the default."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    ignore_eos: bool | None = None
    directive: CacheDirective | None = field(default=None, name=DIRECTIVE_FIELD)

    def __post_init__(self) -> None:
        marks = self.directive.marks if self.directive else ()
        if not all(-(2**63) <= mark.hash < 2**63 for mark in marks):
            raise ValueError(f"each hash in {DIRECTIVE_FIELD} must be a signed 64-bit number")

    def sampling(self, model_defaults: Mapping[str, Any]) -> Sampling:
        chosen = {}
        for name in ("temperature", "top_k", "top_p", "min_p"):
            for value in (model_defaults.get(name), getattr(self, name)):
                if value is not None:
                    chosen[name] = value
        return Sampling(**chosen, seed=self.seed)

    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def template_messages(self) -> list[Message]:
        return [_for_template(message, f"messages[{i}]") for i, message in enumerate(self.messages)]

    def template_variables(self) -> dict[str, Any]:
        variables = {**(self.chat_template_kwargs or {}), "tools": self.tools or None}
        for name in ("add_generation_prompt", "continue_final_message"):
            if (value := getattr(self, name)) is not None:
                variables[name] = value
        return variables


class CompletionRequest(Request, kw_only=True):
    prompt: str | list[_TokenId]
    max_tokens: _Count | None = 16


R = TypeVar("R", bound=Request)


def parse(body: bytes, kind: type[R]) -> R:
    fields = _decode(body)
    for name, neutral in UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in neutral:
            raise _unsupported(f"this value of '{name}'", name)
    if kind is CompletionRequest and "prompt" in fields:
        fields["prompt"] = _only_prompt(fields["prompt"])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise RequestError(
            f"Invalid request: {error}.", param=named[1] if named else None
        ) from None


def _decode(body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=dict[str, Any])
        # Half an emoji, cut by a client that counts in UTF-16, is valid JSON but not valid text.
        repaired = _SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)
        return msgspec.json.decode(repaired, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The body must be a JSON object: {error}.") from None


def _only_prompt(prompt: object) -> object:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise _unsupported("several prompts in one request", "prompt")
    return prompt[0]


def _for_template(message: Message, where: str) -> Message:
    """Templates expect text as a string, no nulls, and a tool call's arguments as an object."""
    if not isinstance(message.get("role"), str):
        raise RequestError(f"{where} needs a 'role'.", param=f"{where}.role")
    shaped = {name: value for name, value in message.items() if value is not None}
    shaped["content"] = _text(shaped.get("content", ""), f"{where}.content")
    if calls := shaped.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise RequestError(f"{where}.tool_calls must be a list.", param=f"{where}.tool_calls")
        shaped["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return shaped


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string, null or a list of parts.", param=where)
    return "".join(_part_text(part, where) for part in content)


def _part_text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise _unsupported(f"content of type '{kind[:50]}'", where)
    raise RequestError(f"Each part of {where} needs a 'type' and its 'text'.", param=where)


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            with suppress(msgspec.DecodeError, RecursionError):  # then it stays as it was written
                parsed = msgspec.json.decode(arguments or "{}")
                return call | {"function": {**function, "arguments": parsed}}
    return call


def _unsupported(what: str, param: str) -> RequestError:
    return RequestError(
        f"The ACE engine does not support {what}; leave it out.",
        param=param,
        code="unsupported_parameter",
    )
