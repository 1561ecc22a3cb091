"""Translates a Messages request to a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gateway.apis.conversation import (
    MAX_PARTS,
    MAX_TOOLS,
    Conversation,
    Image,
    Json,
    Part,
    as_arguments,
    check_size,
    function_tool,
    unreadable_result,
)
from gateway.apis.translated import reasoning_fields, tool_fields
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read
from gateway.prompt.messages import MAX_MESSAGES

# Fields that are not passed on: they are translated, or apply only to Anthropic's servers.
OWN_FIELDS = frozenset(
    {"messages", "system", "tools", "tool_choice", "thinking", "stop_sequences", "max_tokens"}
    | {"output_config", "output_format", "stream_options", "metadata", "cache_control", "betas"}
    | {"anthropic_beta", "anthropic_version", "container", "context_management", "diagnostics"}
    | {"inference_geo", "mcp_servers", "service_tier", "speed"}
)


class _Source(Struct, gc=False):
    type: str
    media_type: str = "image/png"
    data: str = ""
    url: str = ""
    content: "str | list[_Block]" = ""


class _Block(Struct, gc=False):
    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    title: str | None = None
    source: _Source | str | None = None
    content: "str | list[_Block] | dict[str, Any] | None" = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Format(Struct):
    schema: Json


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


_MESSAGES = Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]
_CONTENT = str | list[_Block]
_COUNT = Annotated[int, Meta(ge=1)]


def to_chat(fields: Fields) -> Json:
    """The chat request's fields. A field whose value is None is omitted."""
    messages = _messages(fields)
    output = read(fields, "output_config", _Output) or _Output()
    chat: Json = {
        "messages": messages,
        "max_tokens": read(fields, "max_tokens", _COUNT),
        "stop": read(fields, "stop_sequences", list[str]) or None,
        **_tools(fields),
        **reasoning_fields(thinks(fields), output.effort),
    }
    if shape := output.format or read(fields, "output_format", _Format):
        schema = {"name": "output", "schema": shape.schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    last = messages[-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat


def thinks(fields: Fields) -> bool | None:
    thinking = read(fields, "thinking", _Thinking)
    return thinking.type != "disabled" if thinking else None


def _messages(fields: Fields) -> list[Json]:
    system: str | list[_Block] | None = read(fields, "system", _CONTENT)
    history: list[_Message] = read(fields, "messages", _MESSAGES) or []
    _check_count([system, *(message.content for message in history)])
    conversation = Conversation()
    conversation.system(_parts(system, "system"))
    for number, message in enumerate(history):
        place = f"messages[{number}].content"
        if message.role == "system":
            conversation.system(_parts(message.content, place))
        elif message.role == "user":
            _add_user(conversation, _blocks(message.content), place)
        else:
            _add_assistant(conversation, _blocks(message.content))
    messages = conversation.messages()
    if not (history and messages):
        raise BadRequest("`messages` is required: a list of at least one message.", "messages")
    return messages


def _check_count(contents: list[object]) -> None:
    count = 0
    while contents:
        blocks = contents.pop()
        if isinstance(blocks, list):
            count += len(blocks)
            check_size(count, MAX_PARTS, "content blocks")
            contents += [block.content for block in blocks]
            contents += [each.source.content for each in blocks if isinstance(each.source, _Source)]


def _add_user(conversation: Conversation, blocks: list[_Block], place: str) -> None:
    for block in blocks or [_Block("text", "")]:
        if block.type != "tool_result":
            conversation.user(_parts([block], place))
            continue
        if not block.tool_use_id:
            raise BadRequest(f"A tool_result in `{place}` has no `tool_use_id`.", "messages")
        parts: list[Part] = ["The tool failed."] if block.is_error else []
        for inner in _blocks(block.content):
            parts += _readable(inner) or [unreadable_result(inner.type)]
        conversation.result(block.tool_use_id, parts)


def _add_assistant(conversation: Conversation, blocks: list[_Block]) -> None:
    """Skips redacted thinking and hosted tools' blocks, which other models cannot read."""
    for block in blocks:
        if block.type == "text":
            conversation.assistant([block.text or ""])
        elif block.type == "thinking":
            conversation.reasoning(block.thinking)
        elif block.type == "tool_use":
            if not (block.id and block.name):
                raise BadRequest("Each tool_use in `messages` needs `id` and `name`.", "messages")
            conversation.call(block.id, block.name, as_arguments(block.input or {}))


def _blocks(content: str | list[_Block] | Json | None) -> list[_Block]:
    if isinstance(content, dict):
        content = as_arguments(content)
    return [_Block("text", content)] if isinstance(content, str) else content or []


def _parts(content: str | list[_Block] | None, place: str) -> list[Part]:
    parts: list[Part] = []
    for block in _blocks(content):
        if (readable := _readable(block)) is None:
            raise BadRequest(
                f"`{place}` has a block of type `{block.type[:64]}` that engines cannot read. Send "
                "text, images by URL or in base64, and documents as plain text.",
                place.partition("[")[0],
            )
        parts += readable
    return parts


def _readable(block: _Block) -> list[Part] | None:
    match block:
        case _Block(type="text", text=str(text)):
            return [text]
        case _Block(type="image", source=_Source(type="base64") as source):
            return [Image(f"data:{source.media_type};base64,{source.data}")]
        case _Block(type="image", source=_Source(type="url") as source):
            return [Image(source.url)]
        case _Block(type="document", source=_Source(type="text" | "content") as source):
            return [block.title or "", *_parts(source.data or source.content, "messages")]
        case _Block(type="search_result", source=str(origin), content=list(passages)):
            return [f"{block.title or ''} ({origin})", *_parts(passages, "messages")]
        case _Block(type="tool_reference"):
            return [f"The tool {block.tool_name} is available."]
    return None


def _tools(fields: Fields) -> Json:
    """The chat fields for tools. Anthropic's built-in tools have no schema, and are omitted."""
    listed: list[_Tool] = read(fields, "tools", list[_Tool]) or []
    check_size(len(listed), MAX_TOOLS, "tools")
    own = [tool for tool in listed if tool.type in (None, "custom") or tool.input_schema]
    if not all(tool.name for tool in own):
        raise BadRequest("Each of `tools` needs a `name`.", "tools")
    choice = read(fields, "tool_choice", _ToolChoice) or _ToolChoice("auto")
    if choice.type == "tool" and all(tool.name != choice.name for tool in own):
        message = f"`tool_choice` names `{choice.name[:64]}`, which is not a tool with a schema."
        raise BadRequest(message, "tool_choice")
    named = {"type": "function", "function": {"name": choice.name}}
    choices: dict[str, str | Json] = {"any": "required", "tool": named}
    return tool_fields(
        [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in own
        ],
        choices.get(choice.type, choice.type),
        not choice.disable_parallel_tool_use,
    )
