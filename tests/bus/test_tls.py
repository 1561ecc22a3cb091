"""TLS connections lose nothing and take no large buffer for a small read, on both event loops."""

import asyncio
import random
import ssl
import tracemalloc
from contextlib import asynccontextmanager

import pytest
import uvloop

from benchmarks.rig.servers import HOST, Redis, write_certificate
from bus.connection import connect
from bus.tls import read_into_buffers
from gateway.upstream import http

LARGE = random.Random(0).randbytes(5_000_000)
SMALL_PEAK_BYTES = 128 << 10  # half of what a loop takes for a plain protocol's read


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


async def peak_bytes(work):
    tracemalloc.start()
    try:
        await work
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@asynccontextmanager
async def tls_server(folder, answer):
    """Yields its port, and a context that trusts it."""
    certificate, key = write_certificate(folder)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def serve(reader, writer):
        read_into_buffers(writer.transport)
        await answer(reader, writer)
        writer.close()

    async with await asyncio.start_server(serve, HOST, 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1], ssl.create_default_context(cafile=certificate)


def test_redis_is_read_whole_and_in_small_buffers(run, tmp_path):
    async def main(url):
        async with connect(url) as redis:
            await redis.set("large", LARGE)
            assert await redis.get("large") == LARGE
            assert await peak_bytes(redis.ping()) < SMALL_PEAK_BYTES

    with Redis(tmp_path) as server:
        run(main(server.url))


def test_an_https_engine_is_read_whole_and_in_small_buffers(run, tmp_path, monkeypatch):
    async def answer(reader, writer):
        for body in (b"first", b"small", LARGE):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
            await writer.drain()
        await reader.read()

    async def get(transport):
        call, body = transport.call("/"), bytearray()
        await call.start()
        while chunk := await call.read():
            body += chunk
            await asyncio.sleep(0.001)  # a slow reader, so that reading is paused
        return body

    async def main():
        async with tls_server(tmp_path, answer) as (port, trust):
            monkeypatch.setattr(http, "_tls_context", lambda: trust)
            url = f"https://{HOST}:{port}"
            transport = http.HttpTransport(url, url, "")
            assert await get(transport) == b"first"
            assert await peak_bytes(get(transport)) < SMALL_PEAK_BYTES
            assert await get(transport) == LARGE
            await transport.close()

    run(main())


@pytest.mark.parametrize("size", [0, 1, 16_384, 17_408, 300_000, len(LARGE)])
def test_what_was_sent_just_before_a_close_arrives(run, tmp_path, size):
    async def answer(reader, writer):
        await reader.readline()
        writer.write(LARGE[:size])

    async def main():
        async with tls_server(tmp_path, answer) as (port, trust):
            reader, writer = await asyncio.open_connection(HOST, port, ssl=trust, limit=len(LARGE))
            read_into_buffers(writer.transport)
            writer.write(b"go\n")
            assert await reader.read() == LARGE[:size]
            writer.close()
            await writer.wait_closed()

    run(main())
