"""The last lines that an engine printed, kept within a fixed size."""

import asyncio
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from bus.logs import log_format
from workers.process.exit_cause import exit_cause

MAX_LINES = 500
MAX_LINE_LENGTH = 500

_SECRET_LENGTH = 6
_SEARCHED_LINES = 4_000  # for a cause: each of a server's processes prints a traceback after it
_READ_BYTES = 65_536
_MAX_NOTE_LINES = 10
_NOTE_PART = re.compile(rf".{{1,{MAX_LINE_LENGTH}}}(?= --|$)|.{{1,{MAX_LINE_LENGTH}}}", re.DOTALL)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")

log = logging.getLogger(__name__)


class LogTail:
    def __init__(self, *, hidden: str, echo: bool) -> None:
        """`hidden` is the engine's key, which SGLang prints among its settings."""
        self.version = 0  # incremented for each new line
        self.latest = ""  # the last line of the program now running, finished or not
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._of_this_run: deque[str] = deque(maxlen=_SEARCHED_LINES)
        self._unfinished = b""
        self._hidden = {hidden: "[key]"}
        self._echo = echo

    def hide(self, variables: Mapping[str, str]) -> None:
        """Shows each variable's name in place of its value. A short value, like 1, is no secret."""
        named = {
            text: f"[{name}]" for name, text in variables.items() if len(text) >= _SECRET_LENGTH
        }
        longest_first = sorted((self._hidden | named).items(), key=lambda item: -len(item[0]))
        self._hidden = dict(longest_first)

    def lines(self) -> tuple[str, ...]:
        return tuple(self._lines)

    def explain_exit(self) -> str:
        """A sentence on why the latest program exited."""
        cause = exit_cause(self._of_this_run)
        return f"It said: {cause}" if cause else "It printed no error; see its log."

    def note(self, text: str) -> None:
        """Adds a timestamped line from the worker itself. A long one goes on before a flag."""
        line = f"[{datetime.now(UTC):%Y-%m-%d %H:%M:%S} worker] {self._masked(text)}"
        for part in _NOTE_PART.findall(line)[:_MAX_NOTE_LINES]:
            self._add(part)

    def feed(self, output: bytes) -> None:
        *finished, rest = (self._unfinished + output).split(b"\n")
        for line in filter(None, map(self._clean, finished[-_SEARCHED_LINES:])):
            self._add(line)
            self._of_this_run.append(line)
            self.latest = line
        if self._echo:
            _echo(self._masked(line.decode(errors="replace")) for line in finished)
        self._unfinished = _after_carriage_return(rest)[:_READ_BYTES]
        self.latest = self._clean(self._unfinished) or self.latest

    @contextmanager
    def recording(self) -> Iterator[int]:
        """Yields a pipe for a child's output.

        With asyncio's PIPE, `wait` would block until the child's own children had closed it too.
        """
        loop = asyncio.get_running_loop()
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        loop.add_reader(reading, self._read, reading)
        self.latest = ""
        self._of_this_run.clear()
        try:
            yield writing
        finally:
            loop.remove_reader(reading)
            self._read(reading)
            self.feed(b"\n")
            os.close(reading)
            os.close(writing)

    def _read(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            self.feed(os.read(pipe, _READ_BYTES))

    def _clean(self, line: bytes) -> str:
        text = _TERMINAL_CODES.sub("", _after_carriage_return(line).decode(errors="replace"))
        return self._masked(text).rstrip()[:MAX_LINE_LENGTH]

    def _masked(self, text: str) -> str:
        for secret, name in self._hidden.items():
            text = text.replace(secret, name)
        return text

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self.version += 1


def _echo(lines: Iterable[str]) -> None:
    """Copies whole lines to the worker's stderr. In a JSON log, a plain line becomes a record."""
    for line in filter(str.strip, lines):
        if log_format() == "json" and not line.startswith('{"time"'):
            log.warning("An engine printed: %s", line)
        else:
            with suppress(OSError):  # the terminal is gone
                sys.stderr.write(line + "\n")


def _after_carriage_return(line: bytes) -> bytes:
    """A progress bar draws over itself after each carriage return: only its last state counts."""
    return line[line.rstrip(b"\r").rfind(b"\r") + 1 :]
