"""Check that a JSON schema is of a size to compile quickly, and write it as a grammar's term."""

import json
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from workers.engine.errors import RequestError

Schema = dict[str, Any]

MAX_VALUES = 20_000
MAX_CHARACTERS = 500_000
MAX_DEPTH = 64
MAX_KEYS = 500
MAX_REFERENCES = 500
MAX_MINIMUM = 10_000

_MINIMUMS = ("minItems", "minLength", "minProperties")
_PLAIN = {"type", "properties", "required", "title", "description", "default", "$defs", "$schema"}
_PARTS = ("$defs", "definitions", "anyOf")
_PATTERN_PIECE = re.compile(r"\{(\d{1,18})[\d,]*\}|\\.|.", re.DOTALL)
# Unbounded white space would let a model pad until its tokens run out.
_FREE_LAYOUT = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,32}"}
# Arguments are spaced as templates render them, so that the next prompt extends this reply.
_CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def reply_term(schema: Schema) -> str:
    return _term(schema, _FREE_LAYOUT)


def arguments_term(schema: Schema, *, lenient: bool) -> str:
    """`lenient` passes over the keywords that a grammar cannot express."""
    if schema.get("properties") == {} and schema.keys() <= _PLAIN and not schema.get("required"):
        schema = schema | {"additionalProperties": False}
    return value_term(schema | {"type": "object"}, lenient=lenient)


def value_term(schema: Schema, *, lenient: bool) -> str:
    """For JSON within a call: all its arguments, or one."""
    return _term(schema, _CALL_LAYOUT | (_LENIENT if lenient else {}))


def check_size(schemas: Iterable[Schema], param: str) -> None:
    """All of a request's schemas share the limits."""
    level: list[Any] = list(schemas)
    values = characters = references = 0
    for _ in range(MAX_DEPTH):
        objects = [each for each in level if isinstance(each, dict)]
        lists = [each for each in level if isinstance(each, list)]
        values += sum(map(len, objects)) + sum(map(len, lists))
        refuse_past(values, MAX_VALUES, "values", param)
        texts = [*level, *(key for each in objects for key in each)]
        characters += sum(len(each) for each in texts if isinstance(each, str))
        refuse_past(characters, MAX_CHARACTERS, "characters", param)
        references += sum("$ref" in each for each in objects)
        refuse_past(references, MAX_REFERENCES, "uses of $ref", param)
        for each in objects:
            refuse_past(len(each), MAX_KEYS, "keys in one object", param)
            if isinstance(pattern := each.get("pattern"), str):
                refuse_past(_least_repeats(pattern), MAX_MINIMUM, "repeats in a pattern", param)
            for name in _MINIMUMS:
                if isinstance(least := each.get(name), int | float):
                    refuse_past(least, MAX_MINIMUM, f"as {name}", param)
        level = [value for each in (*map(dict.values, objects), *lists) for value in each]
        if not level:
            return
    refuse_past(MAX_DEPTH + 1, MAX_DEPTH, "levels", param)


def _least_repeats(pattern: str) -> int:
    """How often the pattern's most repeated piece must occur: 600 for `(a{20}b){30,}`."""
    groups, last = [1], 1
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            groups.append(last := 1)
        elif piece[0] == ")" and len(groups) > 1:
            last = groups.pop()
        else:
            last = min(last * int(piece[1]), MAX_MINIMUM + 1) if piece[1] else 1
        groups[-1] = max(groups[-1], last)
    return max(groups)


def refuse_past(count: float, limit: int, what: str, param: str) -> None:
    if count > limit:
        message = f"The JSON schema in '{param}' has over {limit:,} {what}; simplify it."
        raise RequestError(message, param=param, code="schema_too_large")


def _term(schema: Schema, options: dict[str, Any]) -> str:
    closed = _closed(schema, parts_too=not _combines(schema))
    return "%json " + json.dumps(closed | {"x-guidance": options})


def _closed(schema: Any, *, parts_too: bool) -> Any:
    """Forbids unlisted properties where a schema lists some, or a model may never stop."""
    if not isinstance(schema, dict):
        return schema
    close, closed = partial(_closed, parts_too=parts_too), dict(schema)
    for keyword in ("items", "properties", *(_PARTS if parts_too else ())):
        match schema.get(keyword):
            case list(choices):
                closed[keyword] = [*map(close, choices)]
            case dict(inner) if keyword == "items":
                closed[keyword] = close(inner)
            case dict(named):
                closed[keyword] = {name: close(each) for name, each in named.items()}
    match {"required": []} | schema:
        case {"properties": dict(listed), "required": list(required)} if listed:
            if schema.keys() <= _PLAIN and all(str(name) in listed for name in required):
                closed["additionalProperties"] = False
    return closed


def _combines(value: object) -> bool:
    """Whether some object is described in several parts, each of which must then stay open."""
    if isinstance(value, list):
        return any(map(_combines, value))
    if not isinstance(value, dict):
        return False
    sources = value.keys() & {"properties", "required", "$ref", "anyOf", "oneOf"}
    several = len(sources) > 1 and not sources <= {"properties", "required"}
    return several or "allOf" in value or any(map(_combines, value.values()))
