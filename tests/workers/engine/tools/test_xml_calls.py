"""Qwen's XML calls become JSON of the schema's types, stream, and can be held to a schema."""

import json

import jsonschema
import numpy as np
import pytest

from tests.workers.engine.tools.test_tool_calls import XML, builder, cuttings, native, read
from workers.engine.errors import RequestError
from workers.engine.grammar.builder import GrammarBuilder
from workers.engine.grammar.compiler import GrammarCompiler
from workers.engine.tools.allowed_tools import AllowedTools, Tool
from workers.engine.tools.parser import ToolCallParser
from workers.engine.tools.xml_arguments import XmlArguments

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["text", "count"],
    "$defs": {"unit": {"enum": ["1", "two"]}},
}


def allowed_by(matcher):
    (mask,) = matcher.masks([])
    return np.unpackbits(mask.view(np.uint8), bitorder="little")


def xml(name="f", **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def parsed(pieces):
    steps, calls = read(ToolCallParser(XML, {"f": SCHEMA}), pieces), {}
    for piece in (piece for _, pieces in steps for piece in pieces):
        name, arguments = calls.get(piece.index, (piece.name, ""))
        calls[piece.index] = name, arguments + piece.arguments
    return "".join(text for text, _ in steps), [(n, json.loads(a)) for n, a in calls.values()]


CODE = '\n  if a < b:\n    print("</parameter> é\\\\")\n'


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ({}, {}),
        ({"text": CODE, "count": 7}, {"text": CODE, "count": 7}),
        ({"text": "", "note": ""}, {"text": "", "note": ""}),
        ({"text": 12, "unit": 1, "code": 123}, {"text": "12", "unit": "1", "code": "123"}),
        ({"text": "null", "note": "None"}, {"text": "null", "note": None}),
        ({"note": '"quoted"', "code": '"123"'}, {"note": '"quoted"', "code": "123"}),
        ({"flag": "True", "units": '["two"]'}, {"flag": True, "units": ["two"]}),
        ({"count": "many", "flag": "false"}, {"count": "many", "flag": False}),
        ({"unlisted": "[1]", "other": "a b"}, {"unlisted": [1], "other": "a b"}),
    ],
)
def test_values_take_the_schemas_types_however_the_text_is_cut(written, arguments):
    for pieces in cuttings(f"I will look.\n\n{xml(**written)}\n{xml('g')}"):
        assert parsed(pieces) == ("I will look.", [("f", arguments), ("g", {})]), pieces


def test_elements_without_line_breaks_are_read_too():
    for pieces in cuttings(xml(text="a", count=1).replace("\n", "")):
        assert parsed(pieces) == ("", [("f", {"text": "a", "count": 1})]), pieces


def test_text_streams_before_its_element_ends_and_a_cut_call_is_marked():
    parser = ToolCallParser(XML, {"f": SCHEMA})
    _, pieces = parser.add(xml(text="a long text").partition(" text")[0])
    assert [(each.name, each.arguments) for each in pieces] == [("f", ""), ("", '{"text": "a long')]
    assert parser.add("\n</par", last=True) == ("", [])
    assert parser.cut


def test_a_template_that_writes_xml_keeps_its_format(vocabulary):
    writes_call = (
        "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
        "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
    )
    assert builder(vocabulary, native(writes_call)).call_format is XML


@pytest.fixture(scope="module")
def compile_call(vocabulary):
    compiler = GrammarCompiler(vocabulary, 49152)

    def compile_call(schema, strict=True):
        allowed = AllowedTools([Tool("f", schema, strict)], required=True, parallel=False)
        lark = GrammarBuilder(XML, None, compiler.marker).write(None, allowed, "after")
        return compiler.compile(lark, "tools")

    return compile_call


def accepts(matcher, vocabulary, text):
    ended = False
    for token in vocabulary.tokenizer.encode(text, add_special_tokens=False).ids:
        if not allowed_by(matcher)[token]:
            return False
        ended = matcher.advance(token)
    return ended


@pytest.mark.parametrize(
    ("values", "accepted"),
    [
        ({"text": CODE, "count": 7}, True),
        ({"text": "", "count": 0, "note": "None", "unit": "two", "units": '["1"]'}, True),
        ({"text": "a"}, False),
        ({"text": "a", "count": 100}, False),
        ({"text": "a", "count": 1, "unit": "three"}, False),
        ({"text": "a", "count": 1, "unlisted": 1}, False),
    ],
)
def test_the_grammar_holds_a_call_to_its_schema(compile_call, vocabulary, values, accepted):
    assert accepts(compile_call(SCHEMA), vocabulary, xml(**values)) == accepted


def test_a_tool_without_a_schema_takes_any_parameters_or_none(compile_call, vocabulary):
    assert accepts(compile_call({}, strict=False), vocabulary, xml(a=1, b="c"))
    assert accepts(compile_call({"properties": {}}), vocabulary, xml())


def test_what_the_grammar_allows_parses_into_valid_arguments(compile_call, vocabulary):
    bounded = {
        key: part for key, part in SCHEMA["properties"].items() if key not in ("text", "note")
    }
    schema = SCHEMA | {"properties": bounded, "required": ["count", "code"]}
    for seed in range(10):
        random, matcher, tokens = np.random.default_rng(seed), compile_call(schema), []
        while not tokens or not matcher.advance(tokens[-1]):
            tokens.append(int(random.choice(np.flatnonzero(allowed_by(matcher)))))
        _, [(_, arguments)] = parsed([vocabulary.tokenizer.decode(tokens)])
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"anyOf": [{"required": ["flag"]}, {"required": ["note"]}]}, "anyOf"),
        ({"minProperties": 3}, "minProperties"),
        ({"properties": {"x>y": {}}}, "x>y"),
        ({"required": ["other"], "additionalProperties": False}, "'other' both required"),
    ],
)
def test_a_strict_schema_that_elements_cannot_express_is_refused_by_name(
    compile_call, change, named
):
    with pytest.raises(RequestError, match=named):
        compile_call(SCHEMA | change)


def test_unlisted_and_forbidden_parameters_follow_the_schema(compile_call, vocabulary):
    schema = {"properties": {"a": False}, "required": ["b"], "additionalProperties": {"const": 2}}
    assert accepts(compile_call(schema), vocabulary, xml(b=2))
    for wrong in (xml(), xml(b=3), xml(a=1, b=2)):
        assert not accepts(compile_call(schema), vocabulary, wrong)


POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
POINT_OR_NULL = {"anyOf": [POINT, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": {"$ref": "#"}}, [{"b": []}], [[]]),
        ({"$ref": "#/properties/a~1z"}, {"x": 1}, {"x": "1"}),
        ({"items": {"$ref": "#/properties/a~1z/anyOf/0"}, "type": "array"}, [{"x": 1}], [None]),
        ({"type": "integer", "anyOf": [{"minimum": 5}, {"maximum": -5}]}, 7, 1),
        ({"allOf": [{"type": "integer"}, {"minimum": 5}]}, 7, 1),
    ],
)
def test_references_and_combinations_keep_their_meaning(
    compile_call, vocabulary, schema, good, bad
):
    root = {"type": "object", "properties": {"a/z": POINT_OR_NULL, "b": schema}}
    assert accepts(compile_call(root), vocabulary, xml(b=json.dumps(good)))
    assert not accepts(compile_call(root), vocabulary, xml(b=json.dumps(bad)))


def test_a_map_takes_any_parameters(compile_call, vocabulary):
    schema = {"properties": {}, "additionalProperties": {"type": "string"}}
    assert accepts(compile_call(schema), vocabulary, xml(a="b"))
    assert XmlArguments(schema).read("<parameter=a>\n1\n</parameter></function>")[0] == '{"a": "1"}'
    numbers = {"additionalProperties": {"type": "integer"}}
    assert accepts(compile_call(numbers), vocabulary, xml(a=1, b=2))
    assert not accepts(compile_call(numbers), vocabulary, xml(a="b"))


def test_definitions_are_repeated_only_where_they_are_used_and_within_a_limit(compile_call):
    definitions = {"$defs": {"long": POINT | {"description": "a" * 100_000}}}
    numbers = {f"p{n}": {"type": "integer"} for n in range(50)}
    compile_call(definitions | {"properties": numbers})
    uses = {name: {"$ref": "#/$defs/long"} for name in numbers}
    with pytest.raises(RequestError, match="written out"):
        compile_call(definitions | {"properties": uses})
