"""Turn a reply's tokens into text as they come, never showing half a character or stop string."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer

_BROKEN = "\ufffd"
_MOST_UNFINISHED_TOKENS = 16  # then all is shown but the last character, which may be half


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
            [after] if after is not None and _BROKEN not in self._decode([after]) else []
        )
        self._unfinished: list[int] = []
        self._owed = 0  # 1 if the context ends in half a character, which was not shown
        self._withheld = ""

    def add(self, token: int) -> str:
        """The text that is now safe to show. Sets `stopped` on a stop string."""
        self._until_stoppable -= 1
        if marker := self._markers.get(token):
            text, self._unfinished = self._unfinished_text().rstrip(_BROKEN), []
            self._owed = 0
            return self._release(text + marker)
        self._unfinished.append(token)
        text = self._unfinished_text()
        if not text:
            del self._unfinished[:-1]  # or a long run of special tokens is decoded over and over
            return ""
        if text.endswith(_BROKEN) and len(self._unfinished) < _MOST_UNFINISHED_TOKENS:
            return ""
        self._context, self._unfinished = self._unfinished, []
        self._owed = int(text.endswith(_BROKEN))
        return self._release(text.removesuffix(_BROKEN))

    def finish(self) -> str:
        """What was withheld, less a character that the reply ended in the middle of."""
        if self.stopped:
            return ""
        return self._release(self._unfinished_text().rstrip(_BROKEN)) + self._withheld

    def _unfinished_text(self) -> str:
        shown = len(self._decode(self._context)) - self._owed
        return self._decode(self._context + self._unfinished)[shown:]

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
