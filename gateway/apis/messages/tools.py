"""Maps the Messages API's tools, and its choice among them, to chat functions."""

from typing import Literal

import msgspec
from msgspec import Struct

from gateway.apis.conversation import Json
from gateway.apis.plain_text import as_text
from gateway.apis.tool_set import ClientTool, Function, ToolSet
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read

_MODES = {"any": "required", "tool": "required"}


class _Tool(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_built_in(self) -> bool:
        return self.type not in (None, "custom") and not self.input_schema

    def function(self) -> Function:
        return Function(ClientTool(self.name), self.description, self.input_schema, self.strict)


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


def declared_tools(fields: Fields) -> ToolSet:
    """Nothing here can run Anthropic's own tool search, so beside it no tool is deferred."""
    tools: list[_Tool] = read(fields, "tools", list[_Tool]) or []
    tool_set = ToolSet()
    tool_set.count(len(tools))
    client_searches = not any((tool.type or "").startswith("tool_search") for tool in tools)
    for tool in tools:
        if tool.is_built_in:
            tool_set.skip_built_in(tool.type or "")
        elif not tool.name:
            raise BadRequest("Each of `tools` needs a `name`.", "tools")
        elif tool.defer_loading and client_searches:
            tool_set.defer(tool.function())
        else:
            tool_set.offer(tool.function())
    # Claude Code lists a deferred tool only once its search tool has found it.
    loads_tools = any(tool.defer_loading or tool.name == "ToolSearch" for tool in tools)
    if client_searches and loads_tools:
        tool_set.expect_loads()
    return tool_set


def added_tool(tool_set: ToolSet, definition: Json) -> str:
    """Loads a tool that the history defines, and returns the text that describes it."""
    tool_set.count(1)
    try:
        tool = msgspec.convert(definition, _Tool)
    except msgspec.ValidationError:
        return as_text(definition)
    return "" if tool.is_built_in or not tool.name else tool_set.load(tool.function())


def choose_tools(fields: Fields, tool_set: ToolSet) -> None:
    choice = read(fields, "tool_choice", _ToolChoice) or _ToolChoice("auto")
    tool_set.parallel = not choice.disable_parallel_tool_use
    forced = choice.name if choice.type == "tool" else None
    tool_set.choose(_MODES.get(choice.type, choice.type), forced)
