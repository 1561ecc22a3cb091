"""Turn a reply's tokens into text as they come, never showing half a character or stop string."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_PENDING_TOKENS = 16  # after this many, all but the last character is emitted


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        after: int | None = None,
        markers: Mapping[int, str] | None = None,
        min_tokens: int = 0,
    ) -> None:
        """`after` is the token that the reply continues, if it continues a text.

        Special tokens have no text, except `markers`. The first `min_tokens` end no stop string.
        """
        self.stopped = ""  # the stop string that ended the reply
        self._tokenizer = tokenizer
        self._stop = stop
        self._markers = markers or {}
        self._until_stoppable = min_tokens + 1
        # How a token is spelled (a leading space, say) can depend on the one before it.
        self._context = (
            [after] if after is not None and _REPLACEMENT not in self._decode([after]) else []
        )
        self._pending: list[int] = []
        self._half_emitted = 0  # 1 if the context ends in half a character that was not emitted
        self._withheld = ""

    def add(self, token: int) -> str:
        """The text that is now safe to show. Sets `stopped` on a stop string."""
        self._until_stoppable -= 1
        if marker := self._markers.get(token):
            text, self._pending = self._pending_text().rstrip(_REPLACEMENT), []
            self._half_emitted = 0
            return self._release(text + marker)
        self._pending.append(token)
        text = self._pending_text()
        if not text:
            del self._pending[:-1]  # avoids decoding a long run of special tokens again
            return ""
        if text.endswith(_REPLACEMENT) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        self._context, self._pending = self._pending, []
        self._half_emitted = int(text.endswith(_REPLACEMENT))
        return self._release(text.removesuffix(_REPLACEMENT))

    def finish(self) -> str:
        """What was withheld, less a character that the reply ended in the middle of."""
        if self.stopped:
            return ""
        return self._release(self._pending_text().rstrip(_REPLACEMENT)) + self._withheld

    def _pending_text(self) -> str:
        shown = len(self._decode(self._context)) - self._half_emitted
        return self._decode(self._context + self._pending)[shown:]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text

    def _release(self, new_text: str) -> str:
        text = self._withheld + new_text
        stops = self._stop if self._until_stoppable <= 0 else ()
        if found := [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            (end, self.stopped), self._withheld = min(found), ""
            return text[:end]
        safe = possible_start(text, *self._stop)
        self._withheld = text[safe:]
        return text[:safe]


def possible_start(text: str, *stops: str) -> int:
    """The first offset from which `text` could still grow into a stop, or else its length."""
    for at in range(max(0, len(text) - max(map(len, stops), default=0) + 1), len(text)):
        tail = text[at:]
        if any(stop.startswith(tail) and stop != tail for stop in stops):
            return at
    return len(text)
