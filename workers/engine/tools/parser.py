"""Parse tool calls out of a streamed reply, however its text is split into deltas.

Arguments are passed on as the model writes them. What looks like a call but is none stays content.
"""

import re
from collections.abc import Generator, Mapping
from typing import Any, TypeVar

import msgspec

from workers.engine.text.stop_strings import possible_start
from workers.engine.tools.call_format import ToolCallDelta, ToolCallFormat
from workers.engine.tools.xml_arguments import XmlArguments

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a parser that yields when it needs more text

_MAX_HEAD_CHARACTERS = 300
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class ToolCallParser:
    def __init__(
        self,
        call_format: ToolCallFormat,
        tools: Mapping[str, dict[str, Any]],
        *,
        parallel: bool = True,
    ) -> None:
        """`tools` has the schema of each tool's arguments, by its name."""
        self.calls = 0
        self.done = False  # the only call that was allowed is whole
        self.cut = False  # the reply ended inside a call's arguments
        self._format = call_format
        self._tools = tools
        self._parallel = parallel
        self._text = ""  # text that was received and not yet emitted
        self._ended = False
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._parsing = self._read_reply()

    def add(self, text: str, *, last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """The content and the pieces of calls that are now certain."""
        self._text += text
        self._ended = last
        next(self._parsing, None)
        certain = self._content, self._deltas
        self._content, self._deltas = "", []
        return certain

    def _read_reply(self) -> Parsing[None]:
        if self._format.start_tag_optional:
            yield from self._read_calls(tagged=False)
        while not self.done and (start_tag := (yield from self._read_content())):
            if not (yield from self._read_calls(tagged=True)):
                self._content += self._take(self._text.index(start_tag) + len(start_tag))

    def _read_content(self) -> Parsing[str]:
        """Reads content up to the next start tag and the space before it. Returns any such tag."""
        tags = self._format.start_tags
        while not (found := [(self._text.index(tag), tag) for tag in tags if tag in self._text]):
            if self._ended:
                self._content += self._take(len(self._text))
                return ""
            certain = self._text[: possible_start(self._text, *tags)]
            self._content += self._take(len(certain.rstrip()))
            yield
        at, start_tag = min(found)
        self._content += self._take(len(self._text[:at].rstrip()))
        return start_tag

    def _read_calls(self, *, tagged: bool) -> Parsing[bool]:
        """Reads a run of calls and separators. False, consuming nothing, if there is none."""
        before = self.calls
        while True:
            start = yield from self._skip_separators()
            if self.calls > before:
                self._take(start)
                start = 0
            if not (yield from self._read_call(start, tagged or self.calls > before)):
                if self.calls > before and self._format.is_object and self._ends_in_object():
                    self._take(len(self._text))  # one more call, cut before its arguments
                return self.calls > before
            if not self._parallel:
                self.done = True
                return True

    def _ends_in_object(self) -> bool:
        return self._ended and self._text.startswith("{") and _ObjectEnd().find(self._text) is None

    def _skip_separators(self) -> Parsing[int]:
        at, separators = 0, self._format.separators
        while True:
            rest = self._text[at:].lstrip()
            at = len(self._text) - len(rest)
            if not self._ended and any(
                word.startswith(rest) and word != rest for word in separators
            ):
                yield
            elif word := next((word for word in separators if rest.startswith(word)), ""):
                at += len(word)
            else:
                return at

    def _read_call(self, start: int, tagged: bool) -> Parsing[bool]:
        """Reads one call. Without a start tag, an object is a call only if it names a tool."""
        call_format, whole = self._format, _ObjectEnd()
        if call_format.is_object and not self._text.startswith("{", start):
            return False
        scanned = start
        while not (head := call_format.head.match(self._text, start, start + _MAX_HEAD_CHARACTERS)):
            if call_format.is_object and (length := whole.find(self._text[scanned:])) is not None:
                return self._read_unusual_call(start, scanned + length, tagged)
            scanned = len(self._text)
            if self._ended or (
                not call_format.is_object and scanned > start + _MAX_HEAD_CHARACTERS
            ):
                return False
            yield
        if not (tagged or head["name"] in self._tools):
            return False
        self._take(head.end())
        self._begin(head["name"], "")
        if call_format.has_xml_arguments:
            yield from self._read_xml(XmlArguments(self._tools.get(head["name"], {})))
        else:
            yield from self._read_object(_ObjectEnd(), is_arguments=True)
        if call_format.is_object:
            yield from self._read_object(_ObjectEnd(depth=1), is_arguments=False)
        return True

    def _read_xml(self, arguments: XmlArguments) -> Parsing[None]:
        while True:
            piece, self._text = arguments.read(self._text)
            if piece:
                self._deltas.append(ToolCallDelta(self.calls - 1, piece))
            if arguments.done:
                return
            if self._ended:
                self.cut, self._text = True, ""
                return
            yield

    def _read_object(self, end: "_ObjectEnd", *, is_arguments: bool) -> Parsing[None]:
        while True:
            length = end.find(self._text)
            text = self._take(len(self._text) if length is None else length)
            if text and is_arguments:
                self._deltas.append(ToolCallDelta(self.calls - 1, text))
            if length is not None or self._ended:
                self.cut |= is_arguments and length is None
                return
            yield

    def _read_unusual_call(self, start: int, end: int, tagged: bool) -> bool:
        """Reads a call whose name comes last, or whose arguments are absent or a string."""
        try:
            call = msgspec.json.decode(self._text[start:end])
        except (msgspec.DecodeError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not (name and isinstance(name, str) and (tagged or name in self._tools)):
            return False
        self._take(end)
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        self._begin(name, text)
        return True

    def _begin(self, name: str, arguments: str) -> None:
        self._deltas.append(ToolCallDelta(self.calls, arguments, name, self._format.new_id()))
        self.calls += 1

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken


class _ObjectEnd:
    """Finds the brace that closes a JSON object, reading each piece of its text once."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._escaped = False  # the last piece ended in a backslash

    def find(self, piece: str) -> int | None:
        """How much of this piece belongs to the object, if the object ends in it."""
        start = 0
        if piece and self._escaped:
            start, self._escaped = 1, False
        for found in _STRUCTURE.finditer(piece, start):
            sign = found[0]
            if sign == '"':
                self._in_string = not self._in_string
            elif sign == "\\":
                self._escaped = True
            elif sign in "{}" and not self._in_string:
                self._depth += 1 if sign == "{" else -1
                if self._depth == 0:
                    return found.end()
        return None
