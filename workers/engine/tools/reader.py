"""Tell a reply's tool calls from its content as the text comes, however it is cut up.

Arguments are passed on as the model writes them. What looks like a call but is none stays content.
"""

import re
from collections.abc import Collection, Generator
from typing import TypeVar

import msgspec

from workers.engine.text.detokenizer import possible_start
from workers.engine.tools.form import CallPiece, Form

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields when it needs more text

_LONGEST_HEAD = 300
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallReader:
    def __init__(self, form: Form, names: Collection[str], *, several: bool = True) -> None:
        self.calls = 0
        self.done = False  # the only call that was allowed is whole
        self.cut = False  # the reply ended inside a call's arguments
        self._form = form
        self._names = names
        self._several = several
        self._text = ""  # what has come and is not passed on yet
        self._ended = False
        self._content = ""
        self._pieces: list[CallPiece] = []
        self._reading = self._read_reply()

    def add(self, text: str, *, last: bool = False) -> tuple[str, list[CallPiece]]:
        """The content and the pieces of calls that are now certain."""
        self._text += text
        self._ended = last
        next(self._reading, None)
        certain = self._content, self._pieces
        self._content, self._pieces = "", []
        return certain

    def _read_reply(self) -> Reading[None]:
        if self._form.opener_optional:
            yield from self._read_calls(announced=False)
        while not self.done and (yield from self._read_content()):
            if not (yield from self._read_calls(announced=True)):
                opener = self._form.opener
                self._content += self._take(self._text.index(opener) + len(opener))

    def _read_content(self) -> Reading[bool]:
        """Up to the next opener and the white space before it. False if there is none."""
        opener = self._form.opener
        while (at := self._text.find(opener)) < 0:
            if self._ended:
                self._content += self._take(len(self._text))
                return False
            self._content += self._take(
                len(self._text[: possible_start(self._text, opener)].rstrip())
            )
            yield
        self._content += self._take(len(self._text[:at].rstrip()))
        return True

    def _read_calls(self, *, announced: bool) -> Reading[bool]:
        """A run of calls with their glue. False, and nothing is taken, if there is no call."""
        before = self.calls
        while True:
            start = yield from self._past_glue()
            if self.calls > before:
                self._take(start)
                start = 0
            if not (yield from self._read_call(start, announced or self.calls > before)):
                if self.calls > before and self._form.is_object and self._ends_in_object():
                    self._take(len(self._text))  # one more call, cut before its arguments
                return self.calls > before
            if not self._several:
                self.done = True
                return True

    def _ends_in_object(self) -> bool:
        return self._ended and self._text.startswith("{") and _ObjectEnd().find(self._text) is None

    def _past_glue(self) -> Reading[int]:
        at, glue = 0, self._form.glue
        while True:
            rest = self._text[at:].lstrip()
            at = len(self._text) - len(rest)
            if not self._ended and any(word.startswith(rest) and word != rest for word in glue):
                yield
            elif word := next((word for word in glue if rest.startswith(word)), ""):
                at += len(word)
            else:
                return at

    def _read_call(self, start: int, announced: bool) -> Reading[bool]:
        """Unless an opener announced it, only the name of a tool makes an object a call."""
        form, whole = self._form, _ObjectEnd()
        if form.is_object and not self._text.startswith("{", start):
            return False
        scanned = start
        while not (head := form.head.match(self._text, start, start + _LONGEST_HEAD)):
            if form.is_object and (length := whole.find(self._text[scanned:])) is not None:
                return self._read_odd_call(start, scanned + length, announced)
            scanned = len(self._text)
            if self._ended or (not form.is_object and scanned > start + _LONGEST_HEAD):
                return False
            yield
        if not (announced or head["name"] in self._names):
            return False
        self._take(head.end())
        self._begin(head["name"], "")
        yield from self._read_object(_ObjectEnd(), is_arguments=True)
        if form.is_object:
            yield from self._read_object(_ObjectEnd(depth=1), is_arguments=False)
        return True

    def _read_object(self, end: "_ObjectEnd", *, is_arguments: bool) -> Reading[None]:
        while True:
            length = end.find(self._text)
            text = self._take(len(self._text) if length is None else length)
            if text and is_arguments:
                self._pieces.append(CallPiece(self.calls - 1, text))
            if length is not None or self._ended:
                self.cut |= is_arguments and length is None
                return
            yield

    def _read_odd_call(self, start: int, end: int, announced: bool) -> bool:
        """An object with its name last, or with arguments that are absent or in a string."""
        try:
            call = msgspec.json.decode(self._text[start:end])
        except (msgspec.DecodeError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not (name and isinstance(name, str) and (announced or name in self._names)):
            return False
        self._take(end)
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        self._begin(name, text)
        return True

    def _begin(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.calls, arguments, name, self._form.new_id()))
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
            if (sign := found[0]) == '"':
                self._in_string = not self._in_string
            elif sign == "\\":
                self._escaped = True
            elif sign in "{}" and not self._in_string:
                self._depth += 1 if sign == "{" else -1
                if self._depth == 0:
                    return found.end()
        return None
