"""An engine's server-sent events: made whole, read for their counts, and otherwise untouched."""

import re
from collections import deque

from bus.sse import DONE, EventBuffer, data_of
from gateway.upstream import UpstreamError
from gateway.upstream.errors import error_in, status_of_event
from gateway.upstream.token_counts import NAMES_A_COUNT, TokenCounts, reported_in, without_reuse

_ENDINGS = (b"data: [DONE]\n\n", b"data:[DONE]\n\n")
_FINISHED = re.compile(rb'"finish_reason":\s*"|^data: ?\[DONE\]', re.MULTILINE)


class EventReader:
    """Gives out whole events only, so that an error event can follow whatever went before."""

    def __init__(self, shows_usage: bool, hides_reuse: bool = False) -> None:
        self.counts = TokenCounts()
        self.events = 0
        self.done = False  # `[DONE]` has come
        self._shows_usage = shows_usage
        self._hides_reuse = hides_reuse
        self._buffer = EventBuffer()
        self._latest: deque[bytes] = deque(maxlen=3)

    @property
    def error(self) -> tuple[int, bytes] | None:
        """The status and data of the error event with which the engine ended the stream."""
        for events in self._latest:
            for data in data_of(events) if b'"error"' in events else ():
                if error_in(data):
                    return status_of_event(data), data
        return None

    @property
    def complete(self) -> bool:
        """Whether the stream may end here. Some engines send no `[DONE]`, or more after it."""
        return self.done or bool(self.error) or any(map(_FINISHED.search, self._latest))

    def feed(self, chunk: bytes) -> bytes:
        try:
            chunk = self._buffer.feed(chunk)
        except ValueError as error:
            raise UpstreamError(str(error)) from None
        if not chunk:
            return b""
        self._latest.append(chunk)
        self.events += chunk.count(b"\n\n")
        self.done = chunk.endswith(_ENDINGS)
        if self._hides_reuse:
            chunk = without_reuse(chunk)
        if NAMES_A_COUNT.search(chunk):
            return b"".join(map(self._read_counts, chunk[:-2].split(b"\n\n")))
        return chunk

    def flush(self) -> bytes:
        """A last `[DONE]` that lacks its blank line."""
        return self.feed(b"\n\n") if self._buffer.partial.rstrip().endswith(DONE) else b""

    def _read_counts(self, event: bytes) -> bytes:
        if not NAMES_A_COUNT.search(event):
            return event + b"\n\n"
        data = next(data_of(event), b"")
        reported = reported_in(data)
        counts = reported.counts()
        if counts.cached is None:
            counts.cached = self.counts.cached
        if counts.prompt is None:
            self.counts.cached = counts.cached
            return event + b"\n\n"
        self.counts = counts
        if not (reported.has_choices or self._shows_usage):
            return b""
        if (shown := reported.with_cached(data, counts.cached)) is not data:
            event = b"data: " + shown.replace(b"\n", b"")
        return event + b"\n\n"
