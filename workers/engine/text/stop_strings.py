"""End a streamed text at the first of a request's stop strings."""

from collections.abc import Sequence


class StopStrings:
    """Withholds text that may be the start of a stop string, so that no part of one is sent."""

    def __init__(self, stops: Sequence[str], min_tokens: int = 0) -> None:
        self.matched = ""  # the stop string that ended the text
        self._stops = stops
        self._min_tokens = min_tokens
        self._withheld = ""

    def add(self, text: str, num_tokens: int, *, flush: bool = False) -> str:
        """The text that is now safe to send. `num_tokens` is the length of the reply so far."""
        if not self._stops:
            return text
        text = self._withheld + text
        stops = self._stops if num_tokens > self._min_tokens else ()
        found = [(text.index(stop), stop) for stop in stops if stop in text]
        if found:
            end, self.matched = min(found)
            return text[:end]
        end = len(text) if flush else possible_start(text, *self._stops)
        self._withheld = text[end:]
        return text[:end]


def possible_start(text: str, *stops: str) -> int:
    """The first offset from which `text` could still grow into a stop, or else its length."""
    for at in range(max(0, len(text) - max(map(len, stops), default=0) + 1), len(text)):
        tail = text[at:]
        if any(stop.startswith(tail) and stop != tail for stop in stops):
            return at
    return len(text)
