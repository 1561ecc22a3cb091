"""Bodies that cost a gateway most: each costly filling, in each place that an API reads."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.rig.canned_engine import MODEL
from gateway.apis.conversation import MAX_PARTS
from gateway.limits.uploads import MAX_BODY_BYTES
from gateway.prompt.json_limits import (
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_TEXT_BYTES,
    MAX_TOKEN_IDS,
    MAX_VALUES,
)
from gateway.prompt.messages import MAX_MESSAGES

MB = 1 << 20

_ROOM = MAX_BODY_BYTES - 1000
_TEXT_ROOM = MAX_TEXT_BYTES - 1000
_VALUES = MAX_VALUES - 100
_EMOJI = "😀".encode()  # one such character makes Python keep four bytes for each
_NESTED = b"[" * (MAX_DEPTH - 10) + b"]" * (MAX_DEPTH - 10)
_HI = b'{"role":"user","content":"Hi"}'


def _array(item: bytes, count: int) -> bytes:
    return b"[%b]" % ((item + b",") * count)[:-1]


def _text(piece: bytes, size: int, end: bytes = b"") -> bytes:
    return b'"%b%b"' % (piece * (size // len(piece)), end)


_TEXTS: dict[str, Callable[[], bytes]] = {
    "ASCII text": partial(_text, b"a word, or two. ", _ROOM),
    "text with an emoji": partial(_text, b"a word, or two. ", _TEXT_ROOM, b"\\n" + _EMOJI),
    "escapes": partial(_text, b"\\n", _TEXT_ROOM),
    "half an emoji": partial(_text, b"a word, or two. ", _TEXT_ROOM, b"\\ud83d"),
    "too much text": partial(_text, b"a", _ROOM, _EMOJI),
}
_TREES: dict[str, Callable[[], bytes]] = {
    "empty objects": partial(_array, b"{}", _VALUES // 2),
    "too many objects": partial(_array, b"{}", _ROOM // 3),
    "deep nesting": partial(_array, _NESTED, _VALUES // MAX_DEPTH),
    "short keys": lambda: b"{%b}" % b",".join(b'"%x":"ab"' % n for n in range(_VALUES // 2)),
    "all at once": lambda: b"[%b,%b]" % (_TREES["short keys"](), _text(b"a b. ", _ROOM - 2 * MB)),
    "a file and an emoji": lambda: b'["data:%b,"%b"]' % (_text(b"a b. ", _ROOM)[1:], _EMOJI),
    "long numbers": partial(_array, b"7" * MAX_DIGITS, _TEXT_ROOM // (MAX_DIGITS + 1)),
}
_IDS: dict[str, Callable[[], bytes]] = {
    "token ids": partial(_array, b"1", MAX_TOKEN_IDS - 100),
    "too many token ids": partial(_array, b"1", _ROOM // 2),
    "empty lists": partial(_array, b"[]", MAX_TOKEN_IDS // 2 - 100),
}
_LISTS: dict[str, Callable[[], bytes]] = {
    "tiny messages": partial(
        _array,
        b'{"role":"user","content":""},' + _HI.replace(b"user", b"assistant"),
        MAX_MESSAGES // 2,
    ),
    "system messages": partial(_array, _HI.replace(b"user", b"system"), MAX_MESSAGES),
    "tiny parts": lambda: (
        b'[{"role":"user","content":%b}]' % _array(b'{"type":"text","text":"ab"}', MAX_PARTS)
    ),
    "many long messages": lambda: _array(
        b'{"role":"user","content":%b}' % _text(b"word ", 1600), MAX_MESSAGES
    ),
}
_MESSAGES = b'"max_tokens":9,"messages":[%b]'
_CALL = b'{"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f","input":{"a":@}}]}'
_PARTS = b'{"role":"user","content":[{"type":"text","text":@},{"type":"text","text":"Hi"}]}'
_FUNCTION = b'"name":"f","parameters":{"a":@}'
_IMAGE = b'{"type":"image","source":{"type":"base64","media_type":"image/png","data":@}}'
_FILES: dict[str, Callable[[], bytes]] = {"base64": partial(_text, b"aGk/", _ROOM)}

# A path, the name of a place, the body's fields with @ at that place, and what fits there.
_PLACES: list[tuple[str, str, bytes, dict[str, Callable[[], bytes]]]] = [
    ("chat/completions", "history", b'"messages":@', _LISTS),
    ("chat/completions", "parts", b'"messages":[%b]' % _PARTS, _TEXTS),
    ("chat/completions", "call", b'"messages":[{"role":"assistant","tool_calls":@}]', _TREES),
    (
        "chat/completions",
        "schema",
        b'"messages":[%b],"tools":[{"function":{%b}}]' % (_HI, _FUNCTION),
        _TEXTS | _TREES,
    ),
    ("completions", "prompt", b'"prompt":@', _TEXTS | _IDS),
    ("embeddings", "input", b'"input":@', _TEXTS | _IDS),
    ("rerank", "documents", b'"query":"Hi","documents":@', _TREES),
    ("messages", "history", b'"max_tokens":9,"messages":@', _LISTS),
    ("messages", "parts", _MESSAGES % _PARTS, _TEXTS),
    ("messages", "image", _MESSAGES % (b'{"role":"user","content":[%b]}' % _IMAGE), _FILES),
    ("messages", "call", _MESSAGES % _CALL, _TEXTS | _TREES),
    (
        "messages",
        "schema",
        _MESSAGES % _HI + b',"tools":[{"name":"f","input_schema":{"a":@}}]',
        _TEXTS | _TREES,
    ),
    ("responses", "history", b'"input":@', _LISTS),
    ("responses", "instructions", b'"stream":true,"input":"Hi","instructions":@', _TEXTS),
    ("responses", "unknown item", b'"input":[{"type":"new","a":@}]', _TEXTS | _TREES),
    (
        "responses",
        "schema",
        b'"stream":true,"input":"Hi","tools":[{"type":"function",%b}]' % _FUNCTION,
        _TEXTS | _TREES,
    ),
]


def bodies() -> Iterator[tuple[str, str, Callable[[], bytes]]]:
    """Each body's path, its name, and a function that makes it."""
    for path, place, fields, fillings in _PLACES:
        for name, filling in fillings.items():
            yield path, f"{name} in {place}", partial(_body, fields, filling)


def _body(fields: bytes, filling: Callable[[], bytes]) -> bytes:
    return b'{"model":"%b",%b}' % (MODEL.encode(), fields.replace(b"@", filling()))
