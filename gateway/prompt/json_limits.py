"""Refuses JSON that is too deep, or too costly to decode, in linear time and bounded memory.

Decoding holds Python's lock from start to end, and an object takes many times its JSON's size.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from gateway.errors import ApiError, BadRequest

MAX_DEPTH = 128
MAX_VALUES = 260_000  # a key counts as one
MAX_TOKEN_IDS = 4_000_000
MAX_TEXT_BYTES = 8 << 20
MAX_DIGITS = 256  # the time to convert a number grows with the square of its length

_SMALL = 4096  # below this, numpy's overhead is more than its gain
_SLAB = 1 << 18
_LONG_STRING = 256
_STRIDE = 32
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_QUOTE, _BACKSLASH, _OPEN, _CLOSE, _COMMA, _COLON, _SPACE, _ZERO, _NINE = b'"\\{},: 09'
_FOLD = 0x20  # setting this bit turns [ into {, and ] into }


class Weight(NamedTuple):
    values: int  # an empty object or array counts twice
    members: int  # of objects
    text_bytes: int  # all but white space, and the strings that are cheap to decode


class _Slab(NamedTuple):
    start: int
    text: NDArray[np.uint8]
    quotes: NDArray[np.intp]  # where strings begin and end
    in_string: bool  # at its start


def check_nesting(body: bytes | Raw, depth: int = 0) -> None:
    """`depth` is how many levels lie around this piece of a body."""
    if len(body) < _SMALL:
        most_levels = bytes(body).count(b"{") + bytes(body).count(b"[")
    else:
        most_levels = _count_brackets(body)
    if depth + most_levels <= MAX_DEPTH:
        return
    for slab in _slabs(body):
        folded = slab.text | _FOLD
        opens = folded == _OPEN
        brackets = np.flatnonzero(opens | (folded == _CLOSE))
        outside_strings = np.searchsorted(slab.quotes, brackets) % 2 == slab.in_string
        depths = depth + np.cumsum(np.where(opens[brackets[outside_strings]], 1, -1))
        if depths.max(initial=0) > MAX_DEPTH:
            raise too_deep()
        depth = int(depths[-1]) if len(depths) else depth


def is_light(body: bytes, values: int) -> bool:
    """Whether a quick look, blind to strings, shows at most these values and no long number."""
    commas = sum(np.count_nonzero(piece == _COMMA) for piece in _pieces(body))
    most_values = 2 * (commas + _count_brackets(body))  # each may have a key
    sample = body[::_STRIDE].translate(_DIGITS_AS_ZEROS)
    return bool(most_values <= values) and b"0" * (MAX_DIGITS // _STRIDE) not in sample


def weigh(body: bytes) -> Weight:
    """Also refuses a long number."""
    # Python keeps up to four bytes for each character of a text that has any beyond ASCII, and
    # texts get joined. So beside such a character, only a file is cheap.
    only_files = not body.isascii() or b"\\u" in body
    values = members = cheap = opened_at = 0
    for slab in _slabs(body):
        toggles = np.zeros(len(slab.text), bool)
        toggles[slab.quotes] = True
        bare = slab.text[np.logical_xor.accumulate(toggles) == slab.in_string]
        values += int(np.count_nonzero((bare == _COMMA) | (bare | _FOLD == _OPEN)))
        members += int(np.count_nonzero(bare == _COLON))
        cheap += int(np.count_nonzero(bare <= _SPACE))
        non_digits = np.flatnonzero((bare < _ZERO) | (bare > _NINE))
        if np.diff(non_digits, prepend=-1, append=len(bare)).max() > MAX_DIGITS + 1:
            raise BadRequest(f"The body has a number of more than {MAX_DIGITS} digits.")
        quotes = slab.start + slab.quotes
        if slab.in_string:
            quotes = np.insert(quotes, 0, opened_at)
        if len(quotes) % 2:
            quotes, opened_at = quotes[:-1], int(quotes[-1])
        strings = quotes.reshape(-1, 2)
        for start, end in strings[strings[:, 1] - strings[:, 0] > _LONG_STRING].tolist():
            cheap += (end - start) * _is_cheap(body, start, end, only_files)
    return Weight(values + members, members, len(body) - cheap)


def joined(separator: str, texts: Sequence[str]) -> str:
    """Joins a client's texts. One of them may have passed `weigh` by looking like a file."""
    if sum(map(len, texts)) > MAX_TEXT_BYTES and not all(map(str.isascii, texts)):
        raise too_much_text()
    return separator.join(texts)


def too_deep() -> BadRequest:
    return BadRequest(f"The body nests deeper than {MAX_DEPTH} levels. Flatten it.")


def too_many_values() -> BadRequest:
    return BadRequest(
        f"The body has more than {MAX_VALUES:,} values, or more than {MAX_TOKEN_IDS:,} token ids. "
        "Send fewer."
    )


def too_much_text() -> ApiError:
    cause = f"The body has more than {MAX_TEXT_BYTES >> 20} MB of text, not counting files."
    return ApiError(413, "request_too_large", f"{cause} Send less.")


def _is_cheap(body: bytes, start: int, end: int, only_files: bool) -> bool:
    """Whether the string between these two quotes is ASCII with few escapes."""
    if only_files:
        is_file = body.startswith(b'"data:', start) or body[
            max(0, start - 8) : start
        ].rstrip().endswith(b'data":')
        if not (is_file and body[start:end].isascii() and body.find(b"\\u", start, end) < 0):
            return False
    return body.count(b"\\", start, end) <= (end - start) // 16


def _count_brackets(body: bytes | Raw) -> int:
    return int(sum(np.count_nonzero(piece | _FOLD == _OPEN) for piece in _pieces(body)))


def _pieces(body: bytes | Raw) -> Iterator[NDArray[np.uint8]]:
    text = np.frombuffer(body, np.uint8)
    return (text[start : start + _SLAB] for start in range(0, len(text), _SLAB))


def _slabs(body: bytes | Raw) -> Iterator[_Slab]:
    text = np.frombuffer(body, np.uint8)
    start, in_string = 0, False
    while start < len(text):
        slab = text[start : start + _SLAB]
        quotes, ends_in_escape = _real_quotes(slab)
        yield _Slab(start, slab, quotes, in_string)
        in_string ^= len(quotes) % 2 == 1
        start += len(slab) + ends_in_escape


def _real_quotes(slab: NDArray[np.uint8]) -> tuple[NDArray[np.intp], bool]:
    """Where strings begin and end, and whether the byte after the slab is escaped."""
    is_quote = np.append(slab == _QUOTE, False)
    slashes = np.flatnonzero(slab == _BACKSLASH)
    # In a run of backslashes, every other one escapes the byte after it.
    begins_run = np.diff(slashes, prepend=-2) > 1
    run_starts = np.maximum.accumulate(slashes * begins_run)
    escaped = slashes[(slashes - run_starts) % 2 == 0] + 1
    is_quote[escaped] = False
    return np.flatnonzero(is_quote), bool(len(escaped) and escaped[-1] == len(slab))
