"""Keep a message's text from being read as a template's special tokens, such as an end of turn.

A tokenizer finds special tokens before it normalizes. So a character inside one hides it, and a
normalizer that deletes that character leaves the text as it was written.
"""

import re
from collections.abc import Container
from typing import Any, TypeVar

import msgspec
from tokenizers import Tokenizer, normalizers

T = TypeVar("T")

_ESCAPE = "\ufdd3"  # a noncharacter, which no text holds
_UNESCAPE = normalizers.Replace(_ESCAPE, "")


def add_unescaping(tokenizer: Tokenizer) -> None:
    tokenizer.normalizer = normalizers.Sequence([_UNESCAPE, *own_normalizers(tokenizer)])


def own_normalizers(tokenizer: Tokenizer) -> list[normalizers.Normalizer]:
    """The steps of the normalizer that the model came with."""
    normalizer = tokenizer.normalizer
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return [step for step in steps if step is not None and str(step) != str(_UNESCAPE)]


class Escaper:
    """Hides the special tokens that a template writes, except the `kept` ones."""

    def __init__(self, tokenizer: Tokenizer, template_text: str, kept: Container[str]) -> None:
        texts = [
            token.content
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.special and token.content in template_text and token.content not in kept
        ]
        self._escaped = {_in_json(text): _in_json(text[0] + _ESCAPE + text[1:]) for text in texts}
        self._special = re.compile(b"|".join(map(re.escape, self._escaped)) or b"(?!)")

    def escape(self, value: T) -> T:
        """A JSON value with all of its strings escaped."""
        json = msgspec.json.encode(value)
        json, count = self._special.subn(lambda found: self._escaped[found[0]], json)
        return msgspec.json.decode(json) if count else value


def _in_json(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]
