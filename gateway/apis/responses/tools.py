"""Maps the Responses API's types of tool, and its choice among them, to chat functions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.apis.conversation import Json, as_arguments, parse_arguments
from gateway.apis.plain_text import as_text
from gateway.apis.tool_set import ClientTool, Function, ToolSet
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read

TOOL_SEARCH = ClientTool("tool_search", kind="tool_search")

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_Name = Annotated[str, Meta(max_length=256)]


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct, gc=False):
    type: str = ""
    name: _Name = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: "list[_Tool] | None" = None  # of a namespace
    defer_loading: bool | None = None
    execution: str | None = None  # of a tool search: "client", or else the server's

    @property
    def is_client_search(self) -> bool:
        return self.type == "tool_search" and self.execution == "client"


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[_Choice] | None" = None  # of `allowed_tools`

    @property
    def function_name(self) -> str:
        return ClientTool(self.name or self.type, self.namespace).function_name


_CHOICE = Literal["auto", "none", "required"] | _Choice


def declared_tools(fields: Fields, opening: Sequence[object]) -> ToolSet:
    """The request's `tools`, and those of the `additional_tools` items that open its input.

    A client that declares tools in its input adds more there later. Nothing here can run OpenAI's
    own tool search, so tools are deferred only beside the client's.
    """
    tools: list[_Tool] = read(fields, "tools", list[_Tool]) or []
    try:
        tools += msgspec.convert(opening, list[_Tool])
    except msgspec.ValidationError as error:
        raise BadRequest(f"The `additional_tools` are not valid: {error}.", "input") from None
    tool_set = ToolSet()
    client_searches = any(tool.is_client_search for tool in tools)
    for tool, namespace in _flattened(tool_set, tools):
        function = _function(tool, namespace)
        if not (tool.type and (function is None or function.origin.name)):
            cause = "Each of `tools` needs a `type`, and a function needs a `name` beside it."
            raise BadRequest(cause, "tools")
        if function is None:
            tool_set.skip_built_in(tool.type)
        elif tool.defer_loading and client_searches:
            tool_set.defer(function)
        else:
            tool_set.offer(function)
    if client_searches or opening:
        tool_set.expect_loads()
    return tool_set


def added_tools(tool_set: ToolSet, definitions: object) -> str:
    """Loads tools that the history defines, and returns the text that describes them."""
    try:
        tools = msgspec.convert(definitions, list[_Tool])
    except msgspec.ValidationError:
        return as_text({"tools": definitions})
    functions = (_function(tool, namespace) for tool, namespace in _flattened(tool_set, tools))
    return "\n".join(tool_set.load(each) for each in functions if each and each.origin.name)


def choose_tools(fields: Fields, tool_set: ToolSet) -> None:
    tool_set.parallel = read(fields, "parallel_tool_calls", bool) is not False
    choice: str | _Choice = read(fields, "tool_choice", _CHOICE) or "auto"
    if isinstance(choice, str):
        tool_set.choose(choice)
    elif choice.type == "allowed_tools":
        tool_set.choose(choice.mode, allowed=[each.function_name for each in choice.tools or ()])
    else:
        tool_set.choose("required", forced=choice.function_name)


def wrap_input(text: str) -> str:
    """A custom tool's free text, as a function's arguments."""
    return as_arguments({"input": text})


def unwrap_input(arguments: str) -> str:
    match parse_arguments(arguments):
        case {"input": str(text)}:
            return text
    return arguments


def _flattened(
    tool_set: ToolSet, tools: list[_Tool], namespace: str | None = None
) -> Iterator[tuple[_Tool, str | None]]:
    tool_set.count(len(tools))
    for tool in tools:
        if tool.type == "namespace":
            yield from _flattened(tool_set, tool.tools or [], tool.name)
        else:
            yield tool, namespace


def _function(tool: _Tool, namespace: str | None) -> Function | None:
    """None for a built-in tool."""
    if tool.type == "function":
        origin = ClientTool(tool.name, namespace)
        return Function(origin, tool.description, tool.parameters, tool.strict)
    if tool.type == "custom":
        origin = ClientTool(tool.name, namespace, "custom")
        return Function(origin, _describe_custom(tool), _FREE_TEXT)
    if tool.is_client_search:
        return Function(TOOL_SEARCH, tool.description, tool.parameters)
    return None


def _describe_custom(tool: _Tool) -> str:
    lines = [tool.description or "", "Put the tool's whole input, as plain text, in `input`."]
    if tool.format and tool.format.definition:
        lines.append(f"It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return "\n\n".join(filter(None, lines))
