"""Reads the lines of a JSON Lines file, however it was saved: gzip, UTF-16, a BOM, CRLF."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

from bus.encoding import encoding_of

MAX_LINE_CHARACTERS = 16 << 20
MAX_CHARACTERS = 2 << 30  # after decompression
MAX_LINES = 8_000_000  # including blank lines

_NOT_LINES = (
    "this is an array or indented JSON, and each line must hold one whole object. "
    "Convert an array with `jq -c '.[]'`, and indented objects with `jq -c .`"
)


class LinesError(ValueError):
    """What is wrong with a file, and on which line."""


def numbered_lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The file need not be seekable."""
    number = characters = 0
    is_first = True
    try:
        text = _as_text(file)
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            number, characters = number + 1, characters + len(line)
            if len(line) > MAX_LINE_CHARACTERS:
                raise LinesError(f"line {number}: it is longer than {MAX_LINE_CHARACTERS >> 20} MB")
            if characters > MAX_CHARACTERS or number > MAX_LINES:
                raise LinesError(
                    f"line {number}: a file may have at most {MAX_CHARACTERS >> 30} GB and "
                    f"{MAX_LINES:,} lines. Replay a part of it."
                )
            # Files that were joined end to end keep their byte order marks.
            if line := line.lstrip("\ufeff").strip():
                if not line.isascii():
                    line.encode()  # fails on a byte that was not decoded
                if is_first and (line == "{" or line.startswith("[")):
                    raise LinesError(f"line {number}: {_NOT_LINES}")
                is_first = False
                yield number, line
    except UnicodeError:
        raise LinesError(
            f"line {max(number, 1)}: this is not UTF-8 text. Save the file as UTF-8, plain or gzip."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise LinesError(f"line {number + 1}: the file is damaged or cut short: {error}") from None


def _as_text(file: IO[bytes]) -> IO[str]:
    stream = io.BufferedReader(_NonClosingReader(file))
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = io.BufferedReader(_NonClosingReader(gzip.GzipFile(fileobj=stream)))
    return io.TextIOWrapper(stream, encoding_of(stream.peek(2)), errors="surrogateescape")


class _NonClosingReader(io.RawIOBase):
    """Lets any file be peeked at, and leaves it open for its owner."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
