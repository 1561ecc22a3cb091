"""Reads an engine's token counts from a reply, wherever its dialect puts them."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.dialects import DIALECTS
from gateway.dialects.dialect import CACHED_TOKENS

MAX_COUNT = 2**31 - 1

_STANDARD = CACHED_TOKENS.split(".")
_ELSEWHERE = [
    dialect.reports_reuse_in.split(".")
    for dialect in DIALECTS.values()
    if dialect.reports_reuse_in not in ("", CACHED_TOKENS)
]
_COUNT_NAMES = "|".join(["prompt_tokens", *(re.escape(path[-1]) for path in _ELSEWHERE)])
_REUSE_NAMES = "|".join(re.escape(path[-1]) for path in (_STANDARD, *_ELSEWHERE))
_REUSE = re.compile(rf'("(?:{_REUSE_NAMES})":\s*)\d+(?=[\s,}}])'.encode())
_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

# Inside a JSON string the quotes would be escaped, so a reply's text cannot match.
NAMES_A_COUNT = re.compile(f'"(?:{_COUNT_NAMES})"'.encode())


class TokenCounts(Struct, gc=False):
    """None is a count that the engine did not give."""

    prompt: int | None = None
    cached: int | None = None
    completion: int | None = None
    total: int | None = None

    def add_thinking(self) -> None:
        """Counts as output whatever the total holds beyond the prompt."""
        if self.total and self.prompt and self.completion is not None:
            self.completion = max(self.completion, self.total - self.prompt)


class Reported(Struct, frozen=True):
    """A reply, or one event of a stream, read only as far as its counts need."""

    fields: dict[str, Raw]
    usage: Any

    @property
    def has_choices(self) -> bool:
        return bytes(self.fields.get("choices", b"")).strip(b"[] \t\r\n") not in (b"", b"null")

    def counts(self) -> TokenCounts:
        prompt = _count(self.usage, ["prompt_tokens"])
        if prompt is None and not self.has_choices:
            prompt = _count(self.usage, ["total_tokens"])  # all that rerankers give
        completion = _count(self.usage, ["completion_tokens"])
        return TokenCounts(prompt, self._cached(), completion, _count(self.usage, ["total_tokens"]))

    def with_cached(self, body: bytes, cached: int | None) -> bytes:
        """`body`, with its reuse where OpenAI's clients look for it."""
        usage = self.usage
        if cached is None or type(usage) is not dict or _count(usage, _STANDARD[1:]) is not None:
            return body
        details = usage.get("prompt_tokens_details")
        details = {**(details if type(details) is dict else {}), "cached_tokens": cached}
        usage = {**usage, "prompt_tokens_details": details}
        return msgspec.json.encode({**self.fields, "usage": usage})

    def _cached(self) -> int | None:
        for name, *rest in (_STANDARD, *_ELSEWHERE):
            holder = self.usage if name == "usage" else _member(self.fields, name)
            if (cached := _count(holder, rest)) is not None:
                return cached
        return None


def reported_in(body: bytes) -> Reported:
    try:
        fields = _FIELDS.decode(body)
    except _UNREADABLE:
        fields = {}
    return Reported(fields, _member(fields, "usage"))


def without_reuse(json: bytes) -> bytes:
    """A reply or some whole events, with null for each count of reused tokens."""
    return _REUSE.sub(rb"\1null", json)


def _member(fields: dict[str, Raw], name: str) -> object:
    try:
        return msgspec.json.decode(fields[name]) if name in fields else None
    except _UNREADABLE:
        return None


def _count(value: object, path: Iterable[str]) -> int | None:
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value if type(value) is int and 0 <= value <= MAX_COUNT else None
