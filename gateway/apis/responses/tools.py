"""Maps the Responses API's types of tool to chat functions, and calls back to those types."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gateway.apis.conversation import (
    MAX_TOOLS,
    Json,
    as_arguments,
    check_size,
    function_tool,
    parse_arguments,
)
from gateway.errors import BadRequest

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class Tool(Struct, gc=False):
    type: str = ""
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: "list[Tool] | None" = None


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # a custom tool takes free text, not JSON


class ToolSet:
    """A request's tools as chat functions. Hosted tools, such as web search, are omitted."""

    def __init__(self) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, ClientTool] = {}
        self._listed = 0

    def add(self, tools: Sequence[Tool], namespace: str | None = None) -> None:
        self._listed += len(tools)
        check_size(self._listed, MAX_TOOLS, "tools")
        for tool in tools:
            if tool.type == "namespace":
                self.add(tool.tools or (), tool.name)
            elif tool.type in ("function", "custom"):
                self._add(tool, ClientTool(tool.name, namespace, tool.type == "custom"))
            elif not tool.type:
                raise BadRequest("Each of `tools` needs a `type`, such as `function`.", "tools")

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def origin(self, name: str) -> ClientTool:
        """The tool behind a function name. An unknown name passes, for the client to report."""
        return self._origins.get(name) or ClientTool(name)

    def _add(self, tool: Tool, origin: ClientTool) -> None:
        if not tool.name:
            raise BadRequest(f"Each {tool.type} in `tools` needs a `name` beside `type`.", "tools")
        name = flat_name(tool.name, origin.namespace)
        if name in self._origins:
            if self._origins[name] != origin:
                raise BadRequest(f"Two of `tools` go by `{name[:128]}`. Rename one.", "tools")
            return
        self._origins[name] = origin
        if origin.is_custom:
            self.functions.append(function_tool(name, _describe_custom(tool), _FREE_TEXT))
        else:
            self.functions.append(
                function_tool(name, tool.description, tool.parameters, tool.strict)
            )


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def wrap_input(text: str) -> str:
    """A custom tool's free text, as a function's arguments."""
    return as_arguments({"input": text})


def unwrap_input(arguments: str) -> str:
    match parse_arguments(arguments):
        case {"input": str(text)}:
            return text
    return arguments


def _describe_custom(tool: Tool) -> str:
    lines = [tool.description or "", "Put the tool's whole input, as plain text, in `input`."]
    if tool.format and tool.format.definition:
        lines.append(f"It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return "\n\n".join(filter(None, lines))
