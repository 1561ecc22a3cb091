"""A translated request's tools, as chat functions.

Templates print `tools` at the head of the prompt, so a tool that is loaded in mid-conversation is
described where it was loaded. Most engines parse calls only of the functions in `tools`. A request
that can load tools therefore lists one more function from its first turn, which calls any of them.
A tool that comes without such warning joins `tools`, at the price of one cache miss.
"""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from gateway.apis.conversation import Json, as_arguments, check_size
from gateway.dialects.dialect import Dialect
from gateway.errors import BadRequest
from gateway.prompt.repairs import valid_arguments

MAX_TOOLS = 4096
DISPATCHER = "call_loaded_tool"

_DISPATCHER_DESCRIPTION = (
    "Calls a tool that was loaded during the conversation. Give the tool's name, and arguments "
    "that follow the schema that was shown when it was loaded."
)
_DISPATCHER_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "arguments": {"type": "object", "additionalProperties": True},
    },
    "required": ["name", "arguments"],
}
# Types of built-in tool that reach the client's own data or machine. No agent offers them unasked.
_ESSENTIAL_BUILT_INS = (
    *("file_search", "mcp", "memory", "code_", "computer", "text_editor", "apply_patch"),
    *("bash", "shell", "local_shell"),
)


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"

    @property
    def function_name(self) -> str:
        """`functions` is the default namespace: instructions name its tools without it."""
        if not self.namespace or self.namespace == "functions":
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


class Function(Struct, frozen=True, gc=False):
    origin: ClientTool
    description: str | None
    parameters: Json | None
    strict: bool | None = None

    def definition(self, with_strict: bool = False) -> Json:
        """The schema keeps its order of keys, which templates print."""
        definition: Json = {
            "name": self.origin.function_name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {**definition, "strict": True} if self.strict and with_strict else definition


class _Dispatched(Struct):
    name: str
    arguments: Raw = Raw(b"{}")


class ToolSet:
    """Call `offer`, `defer` and `expect_loads` first, then read the history, then `choose`."""

    def __init__(self) -> None:
        self.has_dispatcher = False
        self.parallel = True  # a reply may have several calls
        self._functions: dict[str, Function] = {}  # all that are known, by function name
        self._listed: dict[str, Function] = {}  # those at the head of the prompt
        self._loaded: dict[str, Function] = {}  # those described in the history
        self._built_ins: list[str] = []
        self._count = 0
        self._mode = "auto"
        self._forced: str | None = None
        self._allowed: list[str] | None = None

    def count(self, tools: int) -> None:
        """Call it before translating a list of tools."""
        self._count += tools
        check_size(self._count, MAX_TOOLS, "tools")

    def offer(self, function: Function) -> None:
        self.defer(function)
        self._listed.setdefault(function.origin.function_name, function)

    def defer(self, function: Function) -> None:
        """Makes a function known. The model sees it once it is loaded."""
        name = function.origin.function_name
        if self._functions.setdefault(name, function).origin != function.origin:
            raise BadRequest(f"Two of `tools` go by `{name[:128]}`. Rename one.", "tools")

    def skip_built_in(self, kind: str) -> None:
        """Notes a tool that only the API's maker can run or describe, such as web search."""
        self._built_ins.append(kind)

    def expect_loads(self) -> None:
        if DISPATCHER not in self._functions:
            self.has_dispatcher = True
            self.offer(
                Function(ClientTool(DISPATCHER), _DISPATCHER_DESCRIPTION, _DISPATCHER_SCHEMA)
            )

    def load(self, function: Function) -> str:
        """The text that describes a function in the history."""
        name = function.origin.function_name
        self._functions[name] = function
        shown = self._loaded.get(name) or self._listed.get(name)
        if shown is function or shown == function:
            return f"The tool {name} is available."
        self._loaded[name] = function
        if not self.has_dispatcher:
            self._listed[name] = function
        how = f" through {DISPATCHER}" if self._is_dispatched(name) else ""
        return f"The tool {name} is now available{how}: {as_arguments(function.definition())}"

    def load_by_name(self, name: str) -> str:
        function = self._functions.get(name)
        return self.load(function) if function else f"The tool {name} is not available."

    def unload(self, name: str) -> str:
        """The function stays listed, so that the head of the prompt does not change."""
        return f"The tool {name} is no longer available."

    def as_called(self, name: str, arguments: str) -> tuple[str, str]:
        """A call in the history, in the form in which the model is to make it."""
        if not self._is_dispatched(name):
            return name, arguments
        wrapped = f'{{"name": {as_arguments(name)}, "arguments": {valid_arguments(arguments)}}}'
        return DISPATCHER, wrapped

    def origin(self, name: str) -> ClientTool:
        """The tool behind a function name. An unknown name passes, for the client to report."""
        function = self._functions.get(name)
        return function.origin if function else ClientTool(name)

    def choose(
        self, mode: str, forced: str | None = None, allowed: list[str] | None = None
    ) -> None:
        """Takes chat's `mode`. Refuses a request that depends on a tool that is left out."""
        self._mode, self._forced, self._allowed = mode, forced, allowed
        for name in (allowed or ()) if forced is None else [forced]:
            if name not in self._functions:
                cause = f"`tool_choice` names `{name[:64]}`, which is not a tool with a schema."
                raise BadRequest(cause, "tool_choice")
            self._listed.setdefault(name, self._functions[name])
        has_functions = any(name != DISPATCHER for name in self._functions)
        for kind in self._built_ins if mode != "none" else ():
            if not has_functions or kind.startswith(_ESSENTIAL_BUILT_INS):
                raise BadRequest(
                    f"The request depends on the built-in tool `{kind[:64]}`, which this gateway "
                    "does not have. Remove it, or offer a function that does its work.",
                    "tools",
                )
        if mode == "required" and (not has_functions or allowed == []):
            raise BadRequest("`tool_choice` requires a call, but there is no tool.", "tool_choice")

    @property
    def depends_on_dialect(self) -> bool:
        return bool(self._allowed) or any(function.strict for function in self._listed.values())

    def chat_fields(self, dialect: Dialect) -> Json:
        """The chat fields for tools, as this engine honours them. None omits a field."""
        functions = list(self._listed.values())
        choice: object = None if self._mode == "auto" else self._mode
        if self._forced:
            choice = _named(self._forced)
        elif self._allowed and dialect.takes_allowed_tools:
            allowed = {"mode": self._mode, "tools": [_named(name) for name in self._allowed]}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
        elif self._allowed is not None:
            functions = [self._listed[name] for name in dict.fromkeys(self._allowed)]
        if not functions:
            return {}  # engines reject the other two fields without tools
        definitions = (function.definition(dialect.takes_strict_tools) for function in functions)
        return {
            "tools": [{"type": "function", "function": definition} for definition in definitions],
            "tool_choice": choice,
            "parallel_tool_calls": None if self.parallel else False,
        }

    def _is_dispatched(self, name: str) -> bool:
        return self.has_dispatcher and name not in self._listed


def dispatched(arguments: str) -> tuple[str, str]:
    """The call that a call of the dispatcher stands for. An invalid one is left to the client."""
    try:
        call = msgspec.json.decode(arguments, type=_Dispatched)
        inner = bytes(call.arguments).decode()
        return call.name, msgspec.json.decode(inner) if inner.startswith('"') else inner
    except (msgspec.DecodeError, RecursionError):
        return DISPATCHER, arguments


def _named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
