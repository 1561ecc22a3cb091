"""Reads and writes the file. Every value is read as text, so `no` and `1.10` stay as typed.

The serializer of each field turns its text into a number or a switch, as it does a form's.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from bus.encoding import decoded

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
MAX_VALUES = 500_000  # an alias counts as all that it repeats, here and against MAX_BYTES

_NULLS = {"", "~", "null", "Null", "NULL"}
_MERGE = "<<"
_PLAIN_TAGS = {None, *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map"))}
# Text copied from a web page has no-break spaces, which YAML does not take for spaces.
_LAYOUT = re.compile(r"^[ \xa0-]*(\w+:\xa0)?", re.MULTILINE)
_HEADER = "# ACE Fleet's configuration, without its secrets. Apply it with: ace-fleet apply FILE\n"


class Unreadable(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(frozen=True)
class File:
    document: dict[str, Any]
    lines: dict[str, int]  # by place, such as `destinations.0.name`

    def line_of(self, place: str) -> int:
        """The line of a path. For a missing field, the line of its nearest parent."""
        while place and place not in self.lines:
            place = place.rpartition(".")[0]
        return self.lines.get(place, 1)


def read(raw: bytes) -> File:
    if len(raw) > MAX_BYTES:
        raise Unreadable(1, f"The file is larger than {MAX_BYTES:,} bytes.")
    text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), _decode(raw))
    try:
        return _Reader(yaml.parse(text, yaml.SafeLoader)).file()
    except yaml.MarkedYAMLError as error:
        raise _explain(error) from None
    except yaml.reader.ReaderError as error:
        problem = f"Remove the unprintable character U+{error.character:04X}."
        raise Unreadable(text.count("\n", 0, error.position) + 1, problem) from None


def write(document: dict[str, Any]) -> bytes:
    sections = (
        yaml.dump({title: content}, None, _Dumper, allow_unicode=True, sort_keys=False, width=2**20)
        for title, content in document.items()
    )
    return (_HEADER + "\n".join(sections)).encode()


class _Dumper(yaml.SafeDumper):
    """Indents lists as people do, and writes everything out in full."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _decode(raw: bytes) -> str:
    try:
        return decoded(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Unreadable(line, "This is not UTF-8. Save the file as UTF-8.") from None


def _explain(error: yaml.MarkedYAMLError) -> Unreadable:
    mark, opened = error.problem_mark, error.context_mark
    problem = f"This is not valid YAML: {error.problem}"
    if mark and opened and opened.line != mark.line:
        problem += f", {error.context} from line {opened.line + 1}"
    advice = "Indent with spaces, and quote text that holds `: ` or starts with a sign such as *."
    return Unreadable(mark.line + 1 if mark else 1, f"{problem}. {advice}")


class _Reader:
    """Builds plain values from the parser's events, so that no tag can construct an object."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._lines: dict[str, int] = {}
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # each with its values and characters
        self._values = self._characters = 0

    def file(self) -> File:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, "", 0)):
                if document:
                    raise Unreadable(_line(event), "A second document starts here. Join the two.")
                if not isinstance(value, dict):
                    raise Unreadable(_line(event), "Expected sections, such as `destinations:`.")
                document = value
        if not document:
            raise Unreadable(1, "The file is empty. Start from `ace-fleet export`.")
        return File(document, self._lines)

    def _value(self, event: Any, place: str, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._repeat(event)
        if depth > MAX_DEPTH:
            raise Unreadable(_line(event), f"This is nested more than {MAX_DEPTH} deep.")
        if event.tag not in _PLAIN_TAGS:
            raise Unreadable(_line(event), f"Tags are not read. Remove or quote {event.tag}.")
        values, characters = self._values, self._characters
        self._count(event, 1, len(getattr(event, "value", "")))
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(place, depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(place, depth + 1)
        else:
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        if event.anchor:
            size = self._values - values, self._characters - characters
            self._anchors[event.anchor] = (value, *size)
        return value

    def _list(self, place: str, depth: int) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            inner = f"{place}.{len(items)}"
            self._lines[inner] = _line(event)
            items.append(self._value(event, inner, depth))
        return items

    def _mapping(self, place: str, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent) or len(key.value) > 200:
                raise Unreadable(_line(key), "Expected the name of a field.")
            self._count(key, 0, len(key.value))
            inner = f"{place}.{key.value}".removeprefix(".")
            if key.value in fields:
                problem = f"`{key.value}` was already given on line {self._lines[inner]}."
                raise Unreadable(_line(key), problem)
            self._lines[inner] = _line(key)
            fields[key.value] = self._value(next(self._events), inner, depth)
        if _MERGE not in fields:
            return fields
        merged = fields.pop(_MERGE)
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                line = self._lines[f"{place}.{_MERGE}".removeprefix(".")]
                raise Unreadable(line, "`<<` takes fields, such as `<<: *defaults`.")
            fields |= {name: value for name, value in source.items() if name not in fields}
        return fields

    def _repeat(self, alias: Any) -> Any:
        if alias.anchor not in self._anchors:
            problem = f"Nothing above is marked &{alias.anchor}. Quote text that starts with *."
            raise Unreadable(_line(alias), problem)
        value, values, characters = self._anchors[alias.anchor]
        self._count(alias, values, characters)
        return value

    def _count(self, event: Any, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES:,} characters"
            raise Unreadable(_line(event), f"With its aliases, the file has more than {limits}.")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
