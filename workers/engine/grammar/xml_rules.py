"""Write the Lark rules of a call's arguments as `<parameter=key>` elements."""

import json

from workers.engine.errors import RequestError
from workers.engine.grammar.schemas import Schema, value_term
from workers.engine.tools.xml_arguments import (
    PARAMETER_END,
    PARAMETER_START,
    ValueType,
    object_schema,
)

_END = json.dumps(f"\n{PARAMETER_END}\n")
# These keywords are about the object as a whole, which no rule for one element can enforce.
_WHOLE_OBJECT = {"anyOf", "oneOf", "allOf", "not", "if", "patternProperties", "dependentRequired"}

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
    if not isinstance(properties, dict):
        return '""' if schema.get("additionalProperties") is False else "any_parameter*"
    elements = []
    for key, part in properties.items():
        # In pieces, since the lexer would not back out of one long literal that begins as another.
        start = f'{json.dumps(PARAMETER_START)} {json.dumps(f"{key}>")} "\\n"'
        is_required = isinstance(required, list) and key in required
        elements.append(f"({start} {_value(part, root, lenient)}){'' if is_required else '?'}")
    return " ".join(elements) or '""'


def _value(schema: object, root: Schema, lenient: bool) -> str:
    """A string with a pattern or a bound is written as JSON, whose quotes the parser drops."""
    value = ValueType.of(schema, root)
    if value.takes_any_text:
        return "text_value"
    if value.choices:
        return f"({' | '.join(map(json.dumps, value.choices))}) {_END}"
    return f"{value_term(schema, root, lenient=lenient)} {_END}"
