"""Turn a reply's tokens into text as they come, never showing half a character."""

from collections.abc import Mapping
from functools import lru_cache

from tokenizers import Tokenizer, decoders

_REPLACEMENT = "\ufffd"
_MAX_PENDING_TOKENS = 16  # after this many, all but the last character is emitted


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        after: int | None = None,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        """`after` is the token that the reply continues, if it continues a text.

        Special tokens have no text, except `markers`.
        """
        self._tokenizer = tokenizer
        self._markers = markers or {}
        self._needs_context = not isinstance(tokenizer.decoder, decoders.ByteLevel)
        # How a token is spelled (a leading space, say) can depend on the one before it.
        self._context = (
            [after] if after is not None and _REPLACEMENT not in self._decode([after]) else []
        )
        self._pending: list[int] = []
        self._half_emitted = 0  # 1 if the context ends in half a character that was not emitted

    def add(self, token: int) -> str:
        """The text that is now safe to show."""
        if marker := self._markers.get(token):
            text, self._pending = self._pending_text().rstrip(_REPLACEMENT), []
            self._half_emitted = 0
            return text + marker
        self._pending.append(token)
        text = self._pending_text()
        if not text:
            del self._pending[:-1]  # avoids decoding a long run of special tokens again
            return ""
        if text.endswith(_REPLACEMENT) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        self._half_emitted = int(text.endswith(_REPLACEMENT))
        self._context = self._pending if self._needs_context or self._half_emitted else []
        self._pending = []
        return text.removesuffix(_REPLACEMENT)

    def finish(self) -> str:
        """What was withheld, less a character that the reply ended in the middle of."""
        return self._pending_text().rstrip(_REPLACEMENT)

    def _pending_text(self) -> str:
        if not self._context:
            return self._decode(self._pending)
        shown = len(self._decode(self._context)) - self._half_emitted
        return self._decode(self._context + self._pending)[shown:]

    def _decode(self, tokens: list[int]) -> str:
        if len(tokens) == 1:
            return _text_of(self._tokenizer, tokens[0])
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text


@lru_cache(1 << 15)
def _text_of(tokenizer: Tokenizer, token: int) -> str:
    text: str = tokenizer.decode([token], skip_special_tokens=True)
    return text
