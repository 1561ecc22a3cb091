"""Connections to an engine are used again, unless it has just closed one without a word."""

import asyncio

import pytest

from gateway.upstream import http
from tests.parts import eventually


@pytest.mark.parametrize(("closes_one", "connections"), [(False, 1), (True, 4)])
async def test_a_server_that_closes_unannounced_gets_fresh_connections(
    monkeypatch, closes_one, connections
):
    monkeypatch.setattr(http, "EARLY_CLOSE_SECONDS", 60.0)
    writers = []

    async def answer(reader, writer):
        writers.append(writer)
        while await reader.read(4096):
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        transport = http.HttpTransport(url, url, "")
        for number in range(4):
            assert await transport.fetch("/health", None, seconds=30, limit=9) == (200, b"{}")
            if closes_one and number == 0:
                writers[0].close()
                await eventually(lambda: not transport.idle)
        await transport.close()
    assert len(writers) == connections
