"""Take out of a non-strict tool's schema what no grammar can enforce, and keep the rest."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from workers.engine.errors import RequestError
from workers.engine.grammar.compiler import GrammarCompiler, Matcher
from workers.engine.grammar.schemas import MAX_DEPTH, Schema, arguments_term, check_size
from workers.engine.tools.allowed_tools import AllowedTools

MAX_SECONDS = 2.0  # for one request's search; the tools that are left then take any arguments

_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
# These lead to other schemas, so they cannot be checked alone.
_STRUCTURAL = frozenset({*_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, "$ref"})
_OUTLINE = frozenset({"properties", "items"})


def compile_relaxed(
    allowed: AllowedTools,
    compile_grammar: Callable[[AllowedTools], Matcher],
    compiler: GrammarCompiler,
) -> Matcher:
    """Compiles a reply's grammar. A strict tool's schema can make that fail, and no other's."""
    with suppress(RequestError):
        return compile_grammar(allowed)
    for tool in allowed.tools:
        error = tool.strict and _refusal(tool.parameters, compiler, lenient=False)
        if error:
            message = f"The strict tool '{tool.name}' is refused. {error}"
            raise RequestError(message, param="tools", code=error.code)
    deadline = time.monotonic() + MAX_SECONDS

    def compiles(schema: Schema) -> bool:
        return time.monotonic() < deadline and not _refusal(schema, compiler, lenient=True)

    with suppress(RequestError):  # schemas that compile one by one may be too large together
        return compile_grammar(_with_schemas(allowed, lambda schema: _relax(schema, compiles)))
    return compile_grammar(_with_schemas(allowed, lambda _: {}))


def _refusal(schema: Schema, compiler: GrammarCompiler, *, lenient: bool) -> RequestError | None:
    try:
        check_size([schema], "tools")
        compiler.compile(f"start: {arguments_term(schema, lenient=lenient)}", "tools")
    except RequestError as error:
        return error
    return None


def _with_schemas(allowed: AllowedTools, change: Callable[[Schema], Schema]) -> AllowedTools:
    tools = [
        tool if tool.strict else replace(tool, parameters=change(tool.parameters))
        for tool in allowed.tools
    ]
    return replace(allowed, tools=tools)


def _relax(schema: Schema, compiles: Callable[[Schema], bool]) -> Schema:
    """Drops the keywords that fail alone, then references and combinations, then everything."""
    if compiles(schema):
        return schema
    for structure in (_STRUCTURAL, _OUTLINE):
        relaxed: Schema = _prune(schema, structure, compiles, MAX_DEPTH // 2)
        if compiles(relaxed):
            return relaxed
    return {}


def _prune(
    schema: Any, structure: frozenset[str], compiles: Callable[[Schema], bool], depth: int
) -> Any:
    """Keeps the keywords that compile, and of the structural ones those in `structure`."""
    if not isinstance(schema, dict) or not depth:
        return schema if isinstance(schema, bool) else {}

    def prune(inner: Any) -> Any:
        return _prune(inner, structure, compiles, depth - 1)

    kept = _compiling_keywords(schema, compiles)
    for keyword in structure.intersection(schema):
        match schema[keyword]:
            case dict(named) if keyword in _SCHEMA_MAPS:
                kept[keyword] = {name: prune(each) for name, each in named.items()}
            case list(choices) if keyword in _SCHEMA_LISTS:
                kept[keyword] = [prune(each) for each in choices]
            case inner if keyword in _ONE_SCHEMA:
                kept[keyword] = prune(inner)
            case str(reference) if keyword == "$ref":
                kept[keyword] = reference
    return {keyword: kept[keyword] for keyword in schema if keyword in kept}


def _compiling_keywords(schema: Schema, compiles: Callable[[Schema], bool]) -> Schema:
    def compiles_as_argument(part: Schema) -> bool:
        return compiles({"properties": {"argument": part}, "required": ["argument"]})

    own = {keyword: value for keyword, value in schema.items() if keyword not in _STRUCTURAL}
    if compiles_as_argument(own):
        return own
    kept: Schema = {}
    for keyword in sorted(own, key=lambda keyword: keyword != "type"):
        if compiles_as_argument(kept | {keyword: own[keyword]}):
            kept[keyword] = own[keyword]
    return kept
