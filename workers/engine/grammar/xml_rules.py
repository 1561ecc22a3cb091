"""Write the Lark rules of a call's arguments as `<parameter=key>` elements."""

import json
from typing import Any

from workers.engine.errors import RequestError
from workers.engine.grammar.schemas import MAX_CHARACTERS, Schema, refuse_past, value_term
from workers.engine.tools.xml_arguments import (
    PARAMETER_END,
    PARAMETER_START,
    ValueType,
    is_readable_key,
    object_schema,
    parameter_schema,
    referenced,
)

_END = json.dumps(f"\n{PARAMETER_END}\n")
# These keywords are about the object as a whole, which no rule for one element can enforce.
_WHOLE_OBJECT = {
    *("anyOf", "oneOf", "allOf", "not", "if", "enum", "const"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_OF_THE_DOCUMENT = {"$defs", "definitions", "$id", "$schema"}
# Each parameter's rule repeats the definitions that it uses.
MAX_RULE_CHARACTERS = 2 * MAX_CHARACTERS

SHARED_RULES = {"text_value[lazy]": f"TEXT {_END}"}
_ANY_KEY = rf'{json.dumps(PARAMETER_START)} /[^<>\n]{{1,100}}/ ">\n"'


def xml_arguments_rule(schema: Schema, *, lenient: bool) -> str:
    """The named parameters in their order, or any at all where the schema names none."""
    root, schema = schema, object_schema(schema)
    properties, required = schema.get("properties"), schema.get("required")
    required = [*map(str, required)] if isinstance(required, list) else []
    named = [*(properties if isinstance(properties, dict) else ()), *required]
    parts = {key: parameter_schema(schema, key) for key in named}
    if not lenient:
        _refuse_unenforceable(schema, parts, required)
    if not parts:
        # An empty list of properties is how most tools say that they take none.
        others = schema.get("additionalProperties", properties != {})
        return '""' if others is False else f"({_ANY_KEY} {_value(others, root, lenient)})*"
    elements, characters = ['""'], 0
    for key, part in parts.items():
        if part is False or not is_readable_key(key):
            continue
        # In pieces, since the lexer would not back out of one long literal that begins as another.
        start = f'{json.dumps(PARAMETER_START)} {json.dumps(f"{key}>")} "\\n"'
        elements.append(f"({start} {_value(part, root, lenient)}){'' if key in required else '?'}")
        characters += len(elements[-1])
        refuse_past(
            characters, MAX_RULE_CHARACTERS, "characters with each $ref written out", "tools"
        )
    return " ".join(elements)


def _refuse_unenforceable(schema: Schema, parts: Schema, required: list[str]) -> None:
    problems = [
        *(f"'{each}' at the top of its schema" for each in sorted(_WHOLE_OBJECT & schema.keys())),
        *(f"a parameter named {key!r:.80}" for key in parts if not is_readable_key(key)),
        *(f"{key!r:.80} both required and forbidden" for key in required if parts[key] is False),
    ]
    if problems:
        what = f"a strict tool with {problems[0]}, in this model's XML calls"
        raise RequestError.unsupported(what, "tools")


def _value(schema: Any, root: Schema, lenient: bool) -> str:
    """A string with a pattern or a bound is written as JSON, whose quotes the parser drops."""
    value = ValueType.of(schema, root)
    if value.takes_any_text:
        return "text_value"
    if value.choices:
        return f"({' | '.join(map(json.dumps, value.choices))}) {_END}"
    return f"{value_term(_standalone(schema, root), lenient=lenient)} {_END}"


def _standalone(schema: Schema, root: Schema) -> Schema:
    """One parameter's schema, with the parts of `root` that it refers to as its own `$defs`."""
    numbers: dict[int, int] = {}  # by a part's identity
    parts: list[Any] = [schema]

    def renamed(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(renamed, value)]
        if not isinstance(value, dict):
            return value
        copy = {key: renamed(each) for key, each in value.items()}
        reference = value.get("$ref")
        if isinstance(reference, str) and (target := referenced(reference, root)) is not None:
            if id(target) not in numbers:
                numbers[id(target)] = len(parts)
                parts.append(target)
            copy["$ref"] = f"#/$defs/{numbers[id(target)]}"
        return copy

    definitions = {}
    for number, part in enumerate(parts):  # `renamed` adds to them.
        is_object = isinstance(part, dict)
        own = {k: v for k, v in part.items() if k not in _OF_THE_DOCUMENT} if is_object else part
        definitions[str(number)] = renamed(own)
    return {"$ref": "#/$defs/0", "$defs": definitions}
