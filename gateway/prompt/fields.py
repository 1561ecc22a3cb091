"""A request body as its top-level fields, each left as the bytes that the client sent."""

import codecs
import re
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gateway.errors import BadRequest
from gateway.prompt.json_limits import (
    MAX_DEPTH,
    MAX_TEXT_BYTES,
    MAX_TOKEN_IDS,
    MAX_VALUES,
    Weight,
    check_nesting,
    is_light,
    too_deep,
    too_many_values,
    too_much_text,
    weigh,
)

T = TypeVar("T")

Fields = dict[str, Raw]

MAX_FIELDS = 1_000

_FIELDS = msgspec.json.Decoder(Fields)
# One backslash begins all three forms, which lets a search skip over plain text.
_ESCAPES = re.compile(
    rb"\\(?:\\|(?i:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2})))"
)
_LONE_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def parse(body: bytes, checked_later: str = "", token_field: str = "") -> Fields:
    """`checked_later` names a field whose reader has a cheaper way to bound its nesting.

    `token_field` may hold more token ids than a body may have values: few are decoded at once.
    """
    body = body.removeprefix(codecs.BOM_UTF8)
    weight = None
    if len(body) > MAX_VALUES and (len(body) > MAX_TEXT_BYTES or not is_light(body, MAX_VALUES)):
        weight = weigh(body)
        if 2 * weight.members > MAX_VALUES or weight.values > MAX_TOKEN_IDS:
            raise too_many_values()
    try:
        fields = _decode(body)
    except BadRequest:
        if not _LONE_SURROGATE.search(body):
            raise
        fields = _decode(_without_lone_surrogates(body))
    if weight:
        _check_weight(weight, bytes(fields.get(token_field, b"")))
    if len(fields) > MAX_FIELDS:
        raise BadRequest(f"The body has more than {MAX_FIELDS:,} fields at its top level.")
    for name, value in fields.items():
        if len(value) > MAX_DEPTH and name != checked_later:
            check_nesting(value, depth=1)
    return fields


def read(fields: Fields, name: str, schema: type[T] | Any) -> T | None:
    """One field's value, or None if it is absent or null. A wrong type is refused by name."""
    found = fields.get(name)
    if found is None or found == _NULL:
        return None
    try:
        value: T = msgspec.json.decode(found, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error).replace("`$", f"`{name}")
        raise BadRequest(f"`{name}` is not valid: {cause}.", name) from None
    return value


def raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


_NULL = raw(None)


def _check_weight(weight: Weight, tokens: bytes) -> None:
    ids = weigh(b"" if b'"' in tokens or b"{" in tokens else tokens)
    if weight.values - ids.values > MAX_VALUES:
        raise too_many_values()
    if weight.text_bytes - ids.text_bytes > MAX_TEXT_BYTES:
        raise too_much_text()


def _without_lone_surrogates(body: bytes) -> bytes:
    """Clients that cut text inside an emoji send half of it. No tokenizer takes that."""
    mended = bytearray(body)
    for found in _ESCAPES.finditer(body):
        if found[1]:
            mended[found.start() : found.end()] = rb"\ufffd"
    return bytes(mended)


def _decode(body: bytes) -> Fields:
    try:
        return _FIELDS.decode(body)
    except RecursionError:
        raise too_deep() from None
    except msgspec.ValidationError as error:
        check_nesting(body)
        raise BadRequest(f"The body must be a JSON object: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = error if body.strip() else "it is empty"
        raise BadRequest(f"The body is not valid JSON in UTF-8: {cause}.") from None
