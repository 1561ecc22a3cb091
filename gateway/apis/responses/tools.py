"""The Responses API's kinds of tool as chat's one kind, and the way back."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gateway.apis.completion import parse_arguments
from gateway.apis.conversation import MAX_TOOLS, Json, as_arguments, check_size, function_tool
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


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, not JSON


class Toolbox:
    """Hosted tools, such as web search, run on OpenAI's servers. They are left out."""

    def __init__(self) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, Origin] = {}
        self._listed = 0

    def add(self, tools: Sequence[Tool], namespace: str | None = None) -> None:
        self._listed += len(tools)
        check_size(self._listed, MAX_TOOLS, "tools")
        for tool in tools:
            if tool.type == "namespace":
                self.add(tool.tools or (), tool.name)
            elif tool.type in ("function", "custom"):
                self._add(tool, Origin(tool.name, namespace, tool.type == "custom"))
            elif not tool.type:
                raise BadRequest("Each of `tools` needs a `type`, such as `function`.", "tools")

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def origin(self, name: str) -> Origin:
        """A model may call a tool that does not exist: the client is the one to tell it so."""
        return self._origins.get(name) or Origin(name)

    def _add(self, tool: Tool, origin: Origin) -> None:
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
