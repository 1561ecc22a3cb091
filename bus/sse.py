"""Parses server-sent events. The gateway, the playground and `bench` all read streams with it."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator

MAX_EVENT_BYTES = 16 << 20
DONE = b"[DONE]"


class EventBuffer:
    """Regroups the chunks of a stream into whole events, with LF line endings."""

    def __init__(self) -> None:
        self.partial = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that `chunk` completes. Raises ValueError past MAX_EVENT_BYTES."""
        if not (self.partial or self._after_cr or b"\r" in chunk) and chunk.endswith(b"\n\n"):
            return chunk
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        searched = max(0, len(self.partial) - 1)
        self.partial += chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = self.partial.rfind(b"\n\n", searched)
        if end < 0:
            if len(self.partial) > MAX_EVENT_BYTES:
                raise ValueError(f"it sent an event of over {MAX_EVENT_BYTES >> 20} MB")
            return b""
        events = bytes(self.partial[: end + 2])
        del self.partial[: end + 2]
        return events


def data_of(events: bytes) -> Iterator[bytes]:
    """The data of each of these whole events, `[DONE]` included. Comments have none."""
    for event in events.split(b"\n\n"):
        if lines := [line[5:] for line in event.split(b"\n") if line.startswith(b"data:")]:
            yield b"\n".join(line.removeprefix(b" ") for line in lines)


async def read_data(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each event in a stream, including a last event that lacks its blank line."""
    buffer = EventBuffer()
    async for chunk in chunks:
        for data in data_of(buffer.feed(chunk)):
            yield data
    for data in data_of(bytes(buffer.partial)):
        yield data
