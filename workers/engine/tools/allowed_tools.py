"""The tools of one request, and what its `tool_choice` lets the model do with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workers.engine.errors import RequestError

MAX_TOOLS = 512

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool


@dataclass(frozen=True, slots=True)
class AllowedTools:
    tools: Sequence[Tool]  # the tools that may be called
    required: bool = False
    parallel: bool = True
    narrowed: bool = False  # the prompt lists more tools than these

    @property
    def needs_grammar(self) -> bool:
        return self.required or self.narrowed or any(tool.strict for tool in self.tools)


def allowed_tools(
    listed: Sequence[object], choice: object, parallel: bool | None
) -> AllowedTools | None:
    """Applies `tool_choice` to the listed tools. None if no tool may be called."""
    tools = {tool.name: tool for tool in map(_tool, listed)}
    if len(tools) < len(listed):
        raise RequestError("Two of 'tools' have the same name; rename one.", param="tools")
    parallel = parallel is not False
    match choice:
        case "none":
            return None
        case None | "auto":
            return AllowedTools([*tools.values()], parallel=parallel) if tools else None
        case "required" if tools:
            return AllowedTools([*tools.values()], required=True, parallel=parallel)
        case {"type": "function"}:
            return AllowedTools([_chosen(choice, tools)], required=True, parallel=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            chosen = {tool.name: tool for tool in (_chosen(each, tools) for each in allowed)}
            return AllowedTools([*chosen.values()], mode == "required", parallel, narrowed=True)
    raise RequestError(
        "'tool_choice' must be 'none' or 'auto' or, beside 'tools', 'required', a function or "
        "allowed_tools.",
        param="tool_choice",
    )


def _tool(listed: object) -> Tool:
    match listed:
        case {"type": str(kind)} if kind != "function":
            raise RequestError.unsupported(f"'tools' of type '{kind[:50]}'", "tools")
        case {"function": {"name": str(name)} as function} if _NAME.fullmatch(name):
            parameters, strict = function.get("parameters"), function.get("strict")
            if isinstance(parameters, dict | None) and isinstance(strict, bool | None):
                return Tool(name, parameters or _NO_PARAMETERS, bool(strict))
    raise RequestError(
        "Each of 'tools' needs a 'function' whose 'name' is up to 128 letters, digits and _-.:/, "
        "whose 'parameters', if any, are a JSON schema, and whose 'strict' is true or false.",
        param="tools",
    )


def _chosen(choice: object, tools: dict[str, Tool]) -> Tool:
    match choice:
        case {"function": {"name": str(name)}} if name in tools:
            return tools[name]
    message = "'tool_choice' must give, as function.name, the name of one of 'tools'."
    raise RequestError(message, param="tool_choice")
