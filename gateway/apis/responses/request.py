"""Translates a Responses request to a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gateway.apis.conversation import (
    MAX_PARTS,
    Conversation,
    Image,
    Json,
    Part,
    as_arguments,
    check_size,
    unreadable_result,
)
from gateway.apis.responses.tools import Tool, ToolSet, flat_name, wrap_input
from gateway.apis.translated import reasoning_fields, tool_fields
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read
from gateway.prompt.messages import MAX_MESSAGES

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
# Fields that are not passed on: they are translated, or apply only to OpenAI's servers.
OWN_FIELDS = frozenset(
    {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"}
    | {"reasoning", "text", "stream_options", "store", "include", "metadata", "client_metadata"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "context_management"}
    | {"max_tool_calls", "safety_identifier", "service_tier", "top_logprobs", "truncation", "user"}
    | set(_STATEFUL_FIELDS)
)
# Types of item for hosted tools and OpenAI's own settings, which other models cannot read.
_HOSTED_ITEMS = (
    *("_call", "_output", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("configuration_update", "current_time_reminder", "reasoning_deadline"),
)
_NEEDS = {
    "message": "`role`",
    "function_call": "`call_id`, `name` and `arguments`",
    "custom_tool_call": "`call_id`, `name` and `input`",
    "function_call_output": "`call_id`",
    "custom_tool_call_output": "`call_id`",
}


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class _Item(Struct, gc=False):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: str | list[_Part] | Json | None = None
    tools: list[Tool] | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: str = "auto"


_INPUT = str | Annotated[list[_Item], Meta(max_length=MAX_MESSAGES)]
_CHOICE = Literal["auto", "none", "required"] | _Choice
_COUNT = Annotated[int, Meta(ge=1)]


def to_chat(fields: Fields, tool_set: ToolSet) -> Json:
    """The chat request's fields; those that are None are omitted. Fills `tool_set`."""
    for name in _STATEFUL_FIELDS:
        if read(fields, name, Any):
            raise _stateless(f"`{name}`", name)
    tool_set.add(read(fields, "tools", list[Tool]) or ())
    messages = _messages(fields, tool_set)
    effort = (read(fields, "reasoning", _Reasoning) or _Reasoning()).effort
    parallel = read(fields, "parallel_tool_calls", bool)
    return {
        "messages": messages,
        "max_tokens": read(fields, "max_output_tokens", _COUNT),
        "response_format": _response_format(fields),
        **tool_fields(tool_set.functions, _tool_choice(fields, tool_set), parallel),
        **reasoning_fields(False if effort == "none" else None, effort),
    }


def _messages(fields: Fields, tool_set: ToolSet) -> list[Json]:
    conversation = Conversation()
    conversation.system([read(fields, "instructions", str) or ""])
    items: str | list[_Item] | None = read(fields, "input", _INPUT)
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    contents = [each for item in items or () for each in (item.content, item.summary, item.output)]
    check_size(sum(len(each) for each in contents if isinstance(each, list)), MAX_PARTS, "parts")
    for number, item in enumerate(items or ()):
        if item.type == "additional_tools":
            tool_set.add(item.tools or ())
        else:
            _add(conversation, item, f"input[{number}]")
    messages = conversation.messages()
    if not (items and messages):
        raise BadRequest("`input` is required: a text, or a list of at least one message.", "input")
    return messages


def _add(conversation: Conversation, item: _Item, place: str) -> None:
    match item:
        case _Item(type="message", role="user"):
            conversation.user(_parts(item.content, place))
        case _Item(type="message", role="assistant"):
            conversation.assistant(_parts(item.content, place))
        case _Item(type="message", role="system" | "developer"):
            conversation.system(_parts(item.content, place))
        case _Item(type="reasoning"):
            for part in _listed(item.content or item.summary):
                conversation.reasoning(part.text or "")
        case _Item(type="function_call", call_id=str(call_id), name=str(name), arguments=str()):
            conversation.call(call_id, flat_name(name, item.namespace), item.arguments)
        case _Item(type="custom_tool_call", call_id=str(call_id), name=str(name), input=str()):
            conversation.call(call_id, flat_name(name, item.namespace), wrap_input(item.input))
        case _Item(type="function_call_output" | "custom_tool_call_output", call_id=str(call_id)):
            conversation.result(call_id, [_result_part(part) for part in _listed(item.output)])
        case _:
            _check_may_skip(item.type, place)


def _check_may_skip(kind: str, place: str) -> None:
    if needs := _NEEDS.get(kind):
        raise BadRequest(f"`{place}` is a {kind}, and needs {needs} as text.", "input")
    if kind in ("item_reference", "compaction"):
        raise _stateless(f"The {kind} at `{place}`", "input")
    if not kind.endswith(_HOSTED_ITEMS):
        raise BadRequest(f"`{place}` has the type `{kind[:64]}`, which is not supported.", "input")


def _listed(content: str | list[_Part] | Json | None) -> list[_Part]:
    if isinstance(content, dict):
        content = as_arguments(content)
    return [_Part("input_text", content)] if isinstance(content, str) else content or []


def _parts(content: str | list[_Part] | None, place: str) -> list[Part]:
    parts = []
    for part in _listed(content):
        if (readable := _readable(part)) is None:
            raise BadRequest(
                f"`{place}` has a part of type `{part.type[:64]}` that engines cannot read. Send "
                "text, and images with `image_url`.",
                "input",
            )
        parts.append(readable)
    return parts


def _result_part(part: _Part) -> Part:
    readable = _readable(part)
    return unreadable_result(part.type) if readable is None else readable


def _readable(part: _Part) -> Part | None:
    if part.image_url:
        return Image(part.image_url)
    return part.refusal if part.text is None else part.text


def _tool_choice(fields: Fields, tool_set: ToolSet) -> str | Json | None:
    choice: str | _Choice | None = read(fields, "tool_choice", _CHOICE)
    if not isinstance(choice, _Choice):
        return choice
    if choice.type == "allowed_tools":
        return choice.mode  # a shorter list of tools would change the prompt's prefix
    name = flat_name(choice.name, choice.namespace)
    if name not in tool_set:
        message = "`tool_choice` must name a function or custom tool that is in `tools`."
        raise BadRequest(message, "tool_choice")
    return {"type": "function", "function": {"name": name}}


def _response_format(fields: Fields) -> Json | None:
    match (read(fields, "text", _Text) or _Text()).format:
        case _Format(type="json_schema") as shape:
            schema = {"name": shape.name, "schema": shape.schema, "strict": bool(shape.strict)}
            return {"type": "json_schema", "json_schema": schema}
        case _Format(type="json_object"):
            return {"type": "json_object"}
    return None


def _stateless(what: str, param: str) -> BadRequest:
    return BadRequest(
        f"{what} needs stored state, and the gateway stores none. Send the whole conversation "
        "in `input`, with `store` set to false.",
        param,
    )
