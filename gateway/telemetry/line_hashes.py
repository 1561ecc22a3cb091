"""Keyed hashes of a prompt's lines, which find text that was sent before in another place."""

import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from bus.engine import TOOLS
from bus.misses import Line
from gateway.dialects.dialect import CHAT
from gateway.prompt.fields import Fields
from gateway.prompt.messages import decode_messages, json_array, raw_messages, split_parts
from gateway.prompt.segments import BYTES_PER_TOKEN, completion_text
from gateway.request import ParsedRequest
from gateway.telemetry.times_and_ids import MASK, masked

MAX_CHARACTERS = 131_072
MAX_LINES = 2_048
LONG_LINE = 128  # a longer line is cut, since a repeat of this length must fill a whole piece
MAX_PIECE = 256
LOOK_BACK = 1_024  # to find the first cut after a point, one must have seen the cut before it
# The characters that are searched for a time or an id. The least covers a short prompt whole.
MIN_SEARCHED = 1_280
MAX_SEARCHED = 8_192

_MASKS = re.compile(f"{MASK}+")
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Piece(NamedTuple):
    message: int
    start: int
    text: str
    masked: str = ""  # the text with its times and ids masked, as far as it was searched


def tail_lines(request: ParsedRequest, matched_segments: int, key: bytes) -> list[Line]:
    """The lines that begin after the matched segments, as far as the limits go."""
    lines: list[Line] = []
    read = 0
    for piece in islice(_tail(request, matched_segments), MAX_LINES):
        lines.append(_line(piece, key))
        read += len(piece.text)
        if read >= MAX_CHARACTERS:
            break
    return lines


def _line(piece: Piece, key: bytes) -> Line:
    message, start, text, masked_text = piece
    data = text.encode()
    line = Line(keyed_hash(data, key), message, start, len(text), len(data), MASK in masked_text)
    if line.volatile:
        values = [text[slice(*each.span())] for each in _MASKS.finditer(masked_text)]
        line.values_hash = keyed_hash(MASK.join(["", *values]).encode(), key)
        line.frame_hash = keyed_hash(_MASKS.sub(MASK, masked_text).encode(), key)
        line.size_after = len(text[masked_text.rindex(MASK) + 1 :].encode())
    return line


def keyed_hash(data: bytes, key: bytes) -> int:
    return int.from_bytes(blake2b(data, key=key, digest_size=7).digest())


def cut(text: str, offset: int) -> Iterator[tuple[int, str]]:
    """The pieces that begin at `offset` or later, each with its offset."""
    begin = max(0, offset - LOOK_BACK)
    for start, piece in _lines_and_sentences(text[begin : offset + MAX_CHARACTERS], begin):
        if start < offset:
            continue
        # Where nothing marks a place, count from the end: changes tend to be at the front.
        for stop in reversed(range(len(piece), 0, -MAX_PIECE)):
            first = max(0, stop - MAX_PIECE)
            yield start + first, piece[first:stop]


def _lines_and_sentences(text: str, start: int) -> Iterator[tuple[int, str]]:
    """Lines. A long one is cut by its content, so that an edit moves no other cut."""
    for line in text.split("\n"):
        if len(line) > LONG_LINE:
            yield from _cut_sentences(line, start)
        elif line and not line.isspace():
            yield start, line
        start += len(line) + 1


def _cut_sentences(line: str, start: int) -> Iterator[tuple[int, str]]:
    for sentence in line.replace(". ", ".\n").replace("。", "\n").split("\n"):
        cuts = [
            0,
            *(_content_defined_cuts(sentence) if len(sentence) > LONG_LINE else ()),
            len(sentence),
        ]
        yield from ((start + begin, sentence[begin:end]) for begin, end in pairwise(cuts))
        start += len(sentence) + 1


def _content_defined_cuts(text: str) -> list[int]:
    """About one offset in 64, chosen by the eight characters that follow it."""
    low_bytes = text.encode("utf-32-le")[::4]
    windows: NDArray[np.uint64] = np.ndarray((len(text) - 7,), "<u8", low_bytes, strides=(1,))
    found = np.flatnonzero((windows * _SCRAMBLE) >> np.uint64(58) == 0)
    return list(map(int, found[np.diff(found, prepend=0) >= 16]))


def _tail(request: ParsedRequest, matched_segments: int) -> Iterator[Piece]:
    number, offset = 0, 0
    if not matched_segments:
        yield from _tools(request.fields)
    else:
        message, within = request.prompt.places[matched_segments - 1]
        number, offset = (message + 1, 0) if within is None else (message, within)
    # Whatever changed did so in the first segment that does not match.
    unsearched = BYTES_PER_TOKEN * request.prompt.sizes[matched_segments] + MAX_PIECE
    unsearched = min(max(unsearched, MIN_SEARCHED), MAX_SEARCHED)
    for message, (text, calls) in enumerate(_texts(request, number), number):
        searched = masked(text[offset : offset + unsearched])
        unsearched -= len(searched)
        for start, line in cut(text, offset):
            yield Piece(message, start, line, searched[start - offset : start - offset + len(line)])
        if calls:
            yield Piece(message, len(text), msgspec.json.encode(calls, order="sorted").decode())
        offset = 0


def _tools(fields: Fields) -> Iterator[Piece]:
    tools = msgspec.json.decode(fields.get("tools") or fields.get("functions") or b"[]")
    for place, tool in enumerate(tools if isinstance(tools, list) else ()):
        if isinstance(tool, dict):
            tool.pop("cache_control", None)
        # Sorted, so that a tool whose keys were shuffled is known again.
        yield Piece(TOOLS, place, msgspec.json.encode(tool, order="sorted").decode())


def _texts(request: ParsedRequest, first: int) -> Iterator[tuple[str, Any]]:
    """Each message's text and tool calls."""
    if request.api.route != CHAT:
        yield completion_text(request.fields), None
        return
    tail = json_array(raw_messages(request.fields)[first:])
    for message in decode_messages(tail, request.fields):
        content = message.content or ""
        text = content if isinstance(content, str) else split_parts(content)[0]
        yield text, message.tool_calls or message.function_call
