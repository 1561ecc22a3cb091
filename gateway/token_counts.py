"""Reads an engine's token counts from a reply, wherever its kind of engine puts them."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

MAX_COUNT = 2**31 - 1


class Counts(Struct, gc=False):
    """None is a count that the engine did not give."""

    prompt: int | None = None
    cached: int | None = None
    completion: int | None = None


class Reported(Struct, gc=False):
    """The parts of a reply, or of one event of a stream, that bear on its counts."""

    usage: Any = None
    timings: Any = None
    choices: list[Raw] | None = None

    def counts(self) -> Counts:
        prompt = _count(self.usage, "prompt_tokens")
        cached = self._standard_cached()
        if cached is None:
            cached = _count(self.timings, "cache_n")
        if prompt is None and not self.choices:
            prompt = _count(self.usage, "total_tokens")  # all that rerankers give
        return Counts(prompt, cached, _count(self.usage, "completion_tokens"))

    def with_cached(self, body: bytes, cached: int | None) -> bytes:
        """`body`, with its reuse where OpenAI's clients look for it."""
        if cached is None or type(self.usage) is not dict or self._standard_cached() is not None:
            return body
        details = self.usage.get("prompt_tokens_details")
        details = {**(details if type(details) is dict else {}), "cached_tokens": cached}
        try:
            fields: dict[str, object] = {**msgspec.json.decode(body, type=dict[str, Raw])}
        except (msgspec.DecodeError, UnicodeDecodeError):  # a name that the first reading skipped
            return body
        fields["usage"] = {**self.usage, "prompt_tokens_details": details}
        return msgspec.json.encode(fields)

    def _standard_cached(self) -> int | None:
        details = self.usage.get("prompt_tokens_details") if type(self.usage) is dict else None
        return _count(details, "cached_tokens")


_DECODER = msgspec.json.Decoder(Reported)


def reported_in(body: bytes) -> Reported:
    try:
        return _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Reported()


def _count(holder: object, name: str) -> int | None:
    value = holder.get(name) if type(holder) is dict else None
    return value if type(value) is int and 0 <= value <= MAX_COUNT else None
