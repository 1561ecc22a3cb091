"""Write the Lark rules of a call's arguments as `<parameter=key>` elements."""

import json
from typing import Any

from workers.engine.errors import RequestError
from workers.engine.grammar.schemas import MAX_CHARACTERS, Schema, refuse_past, value_term
from workers.engine.tools.xml_arguments import (
    PARAMETER_END,
    PARAMETER_START,
    ValueType,
    object_schema,
    referenced,
)

_END = json.dumps(f"\n{PARAMETER_END}\n")
# These keywords are about the object as a whole, which no rule for one element can enforce.
_WHOLE_OBJECT = {"anyOf", "oneOf", "allOf", "not", "if", "patternProperties", "dependentRequired"}
_OF_THE_DOCUMENT = {"$defs", "definitions", "$id", "$schema"}
# Each parameter's rule repeats the definitions that it uses.
MAX_RULE_CHARACTERS = 2 * MAX_CHARACTERS

SHARED_RULES = {
    "text_value[lazy]": f"TEXT {_END}",
    "any_parameter": rf'{json.dumps(PARAMETER_START)} /[^<>\n]{{1,100}}/ ">\n" text_value',
}


def xml_arguments_rule(schema: Schema, *, lenient: bool) -> str:
    """The listed parameters in their order, or any at all where the schema lists none."""
    root, schema = schema, object_schema(schema)
    if not lenient and (keywords := sorted(_WHOLE_OBJECT & schema.keys())):
        what = f"A strict tool with '{keywords[0]}' at the top of its schema, for this model,"
        raise RequestError.unsupported(what, "tools")
    properties, required = schema.get("properties"), schema.get("required")
    if not (properties and isinstance(properties, dict)):
        # An empty list of properties is how most tools say that they take none.
        takes_others = schema.get("additionalProperties", properties != {})
        return '""' if takes_others is False else "any_parameter*"
    elements, characters = [], 0
    for key, part in properties.items():
        # In pieces, since the lexer would not back out of one long literal that begins as another.
        start = f'{json.dumps(PARAMETER_START)} {json.dumps(f"{key}>")} "\\n"'
        is_required = isinstance(required, list) and key in required
        elements.append(f"({start} {_value(part, root, lenient)}){'' if is_required else '?'}")
        characters += len(elements[-1])
        refuse_past(
            characters, MAX_RULE_CHARACTERS, "characters with each $ref written out", "tools"
        )
    return " ".join(elements)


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
