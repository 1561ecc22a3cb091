"""Turn a call's `<parameter=key>` elements into a JSON object, piece by piece as they stream.

A value is bare text, so only the tool's schema can tell the number 1 from the string "1".
"""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

from workers.engine.text.stop_strings import possible_start

PARAMETER_START, PARAMETER_END, FUNCTION_END = "<parameter=", "</parameter>", "</function>"

MAX_BRANCHES = 64  # of one parameter's schema, through references and alternatives
_MAX_KEY_CHARACTERS = 300
_KEY = re.compile(rf"\s*{PARAMETER_START}([^<>\n]{{0,{_MAX_KEY_CHARACTERS}}})>(?:\n|(?=[^\n]))")
# A value may hold the end tag as text, so it ends only where the call goes on after that tag.
_FOLLOWERS = (PARAMETER_START, FUNCTION_END)
_VALUE_END = re.compile(rf"\n?{PARAMETER_END}\s*(?={PARAMETER_START}|{FUNCTION_END})")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_TYPE_NAMES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_STRING_CONSTRAINTS = {"pattern", "format", "minLength", "maxLength", "enum", "const"}
_TYPE_KEYWORDS = {"type", "$ref", "anyOf", "oneOf", "allOf", *_STRING_CONSTRAINTS}


@dataclass(frozen=True, slots=True)
class ValueType:
    """What a parameter's schema allows."""

    types: frozenset[str]  # JSON's names, with "number" for integers too
    takes_any_text: bool
    choices: tuple[str, ...] = ()  # if it is one of a few strings

    @classmethod
    def of(cls, schema: object, root: dict[str, Any]) -> "ValueType":
        branches = _branches(schema, root)
        types = [_types_of(branch) for branch in branches]
        takes_any_text = any(
            "string" in own and _STRING_CONSTRAINTS.isdisjoint(branch)
            for branch, own in zip(branches, types, strict=True)
        )
        listed = [_listed_values(branch) or [None] for branch in branches]
        values = [value for each in listed for value in each]
        choices = tuple(value for value in values if isinstance(value, str))
        all_types = frozenset(name for own in types for name in own)
        return cls(all_types, takes_any_text, choices if len(choices) == len(values) else ())

    @property
    def is_text(self) -> bool:
        return bool(self.choices) or (self.takes_any_text and self.types == {"string"})

    def to_json(self, text: str) -> str:
        """What is not a value of an allowed type is passed on as the string that it is."""
        bare = text.strip()
        try:
            value = msgspec.json.decode(_PYTHON_LITERALS.get(bare, bare))
        except (msgspec.DecodeError, RecursionError):
            return _string(text)
        keeps_quotes = isinstance(value, str) and self.takes_any_text
        if keeps_quotes or _TYPE_NAMES[type(value)] not in self.types:
            return _string(text)
        return _PYTHON_LITERALS.get(bare, bare)


class XmlArguments:
    """Reads what follows `<function=name>`, up to and including `</function>`."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.done = False
        self._schema = schema
        self._object = object_schema(schema)
        self._before_key = "{"
        self._value: ValueType | None = None  # None between two parameters
        self._held: list[str] = []  # a value that is not text, until it ends

    def read(self, text: str) -> tuple[str, str]:
        """The JSON that is now certain, and the text that was not used."""
        pieces = []
        while not self.done:
            piece, rest = self._read_key(text) if self._value is None else self._read_value(text)
            pieces.append(piece)
            if rest == text:
                break
            text = rest
        return "".join(pieces), text

    def _read_key(self, text: str) -> tuple[str, str]:
        if key := _KEY.match(text):
            self._value = ValueType.of(parameter_schema(self._object, key[1]), self._schema)
            before, self._before_key = self._before_key, ", "
            return f"{before}{_string(key[1])}: " + '"' * self._value.is_text, text[key.end() :]
        bare = text.lstrip()
        is_unfinished_key = bare.startswith(PARAMETER_START) and "\n" not in bare
        if _may_begin_follower(bare) or (is_unfinished_key and len(bare) < 2 * _MAX_KEY_CHARACTERS):
            return "", text
        self.done = True  # Anything but a parameter ends the call.
        return "{}" if self._before_key == "{" else "}", bare.removeprefix(FUNCTION_END)

    def _read_value(self, text: str) -> tuple[str, str]:
        assert self._value is not None
        value, end = self._value, _VALUE_END.search(text)
        certain = end.start() if end else _possible_value_end(text)
        rest = text[end.end() if end else certain :]
        if end:
            self._value = None
        if value.is_text:
            return _string(text[:certain])[1:-1] + '"' * bool(end), rest
        self._held.append(text[:certain])
        if not end:
            return "", rest
        whole, self._held = "".join(self._held), []
        return value.to_json(whole), rest


def object_schema(root: dict[str, Any]) -> dict[str, Any]:
    """The schema of a tool's arguments, past any reference at its top."""
    schema = root
    for _ in range(MAX_BRANCHES):
        match schema:
            case {"$ref": str(reference)}:
                target = referenced(reference, root)
                schema = target if isinstance(target, dict) else {}
            case {"anyOf": [dict(only)]} | {"oneOf": [dict(only)]} | {"allOf": [dict(only)]}:
                schema = only
            case _:
                break
    return schema


def parameter_schema(schema: dict[str, Any], key: str) -> object:
    listed = schema.get("properties")
    if isinstance(listed, dict) and key in listed:
        return listed[key]
    return schema.get("additionalProperties", True)


def is_readable_key(key: str) -> bool:
    return bool(_KEY.fullmatch(f"{PARAMETER_START}{key}>\n"))


def referenced(reference: str, root: dict[str, Any]) -> object:
    """The part of `root` that a `$ref` points to, or None."""
    document, *steps = unquote(reference).split("/")
    target: object = root if document == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _possible_value_end(text: str) -> int:
    """The first offset from which `text` could still grow into the end of a value."""
    value, tag, after = text.rpartition(PARAMETER_END)
    if tag and _may_begin_follower(after.lstrip()):
        return len(value.removesuffix("\n"))
    return possible_start(text, PARAMETER_END, f"\n{PARAMETER_END}")


def _may_begin_follower(text: str) -> bool:
    return any(tag.startswith(text) and tag != text for tag in _FOLLOWERS)


def _branches(schema: object, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas that a value may match. One that is unknown allows anything."""
    pending = [schema]
    found: list[dict[str, Any]] = []
    for _ in range(MAX_BRANCHES):
        if not pending:
            return found
        match pending.pop(0):
            case {"$ref": str(reference)}:
                pending.append(referenced(reference, root))
            case (
                {"anyOf": [_, *_] as parts, **shared}
                | {"oneOf": [_, *_] as parts, **shared}
                | {"allOf": [_] as parts, **shared}
            ):
                pending += [_merged(shared, part) for part in parts[:MAX_BRANCHES]]
            case {"allOf": [*parts], **shared}:
                pending.append(_merged(shared, *parts[:MAX_BRANCHES]))
            case dict(branch):
                found.append(branch)
            case _:
                found.append({})
    return [{}]


def _merged(*parts: object) -> dict[str, Any]:
    """Of schemas that all apply, the keywords that tell a value's type."""
    schemas = [part for part in parts if isinstance(part, dict)]
    return {key: each[key] for each in schemas for key in _TYPE_KEYWORDS if key in each}


def _listed_values(branch: dict[str, Any]) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def _types_of(branch: dict[str, Any]) -> set[str]:
    if values := _listed_values(branch):
        return {_TYPE_NAMES[type(value)] for value in values}
    named = branch.get("type") or list(_TYPE_NAMES.values())
    names = map(str, named if isinstance(named, list) else [named])
    return {"number" if name == "integer" else name for name in names}


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
