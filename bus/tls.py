"""Reads a TLS connection without fragmenting the heap.

For a plain protocol, asyncio and uvloop allocate 256 KB for each read and shrink it in place. The
remnants pin glibc's heap, which then grows with each request. A buffered protocol avoids that.
"""

import asyncio
from typing import cast

# The loop's hint may leave out a record that was partly read before.
_LARGEST_RECORD_BYTES = 17 << 10


def read_into_buffers(transport: asyncio.BaseTransport) -> None:
    """Call it once a TLS connection is made. Its protocol sees no difference."""
    if not transport.is_closing():
        transport.set_protocol(_Buffered(cast(asyncio.Protocol, transport.get_protocol())))


class _Buffered(asyncio.BufferedProtocol):
    def __init__(self, protocol: asyncio.Protocol) -> None:
        self._protocol = protocol

    def get_buffer(self, sizehint: int) -> memoryview:
        self._buffer = memoryview(bytearray(max(sizehint, 0) + _LARGEST_RECORD_BYTES))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        del self._buffer  # an idle connection keeps none
        self._protocol.data_received(data)

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
