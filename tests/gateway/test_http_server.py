"""HTTP as clients other than aiohttp speak it."""

import asyncio
import contextlib
import json

import pytest

from tests.messages import user
from tests.parts import eventually

BODY = json.dumps({"model": "chat", "messages": [user("Hello")]}).encode()
STREAM = BODY[:-1] + b', "stream": true}'


def head(body=BODY, *lines, version=b"1.1", key=b"key"):
    fixed = [b"POST /v1/chat/completions?x=1 HTTP/" + version, b"Authorization: Bearer " + key]
    return b"\r\n".join([*fixed, b"Content-Length: %d" % len(body), *lines, b"", b""])


@contextlib.asynccontextmanager
async def connection(rig):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.url.rpartition(":")[2])
    with contextlib.closing(writer):
        yield reader, writer


async def all_that_answers(rig, data):
    async with connection(rig) as (reader, writer):
        writer.write(data)
        return await reader.read()


async def test_pipelined_requests_are_answered_in_order(rig):
    await rig.start()
    requests = head(STREAM) + STREAM + head(key=b"wrong") + BODY + b"HEAD /healthz HTTP/1.1\r\n\r\n"
    replies = await all_that_answers(rig, requests + head(BODY, b"Connection: close") + BODY)
    statuses = [reply[:3] for reply in replies.split(b"HTTP/1.1 ")[1:]]
    assert statuses == [b"200", b"401", b"200", b"200"]
    assert b'"ok"' not in replies


async def test_an_http_1_0_stream_is_not_chunked(rig):
    await rig.start()
    reply = await all_that_answers(rig, head(STREAM, version=b"1.0") + STREAM)
    assert reply.partition(b"\r\n\r\n")[2].startswith(b"data: {")
    assert reply.endswith(b"data: [DONE]\n\n")


async def test_a_body_is_invited_only_from_a_good_key(rig):
    await rig.start()
    async with connection(rig) as (reader, writer):
        writer.write(head(BODY, b"Expect: 100-continue"))
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(BODY)
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    refusal = await all_that_answers(rig, head(BODY, b"Expect: 100-continue", key=b"wrong"))
    assert refusal.startswith(b"HTTP/1.1 401 ")


async def test_an_offer_of_http_2_is_declined_and_the_request_served(rig):
    await rig.start()
    offer = (b"Connection: Upgrade, HTTP2-Settings, close", b"Upgrade: h2c", b"HTTP2-Settings: AA")
    assert b"Hello from" in await all_that_answers(rig, head(BODY, *offer) + BODY)


async def test_a_client_that_sends_all_before_it_reads_still_sees_its_refusal(rig):
    await rig.start()
    body = b" " * (33 << 20)
    async with connection(rig) as (reader, writer):
        writer.write(head(body, b"Connection: close") + body)
        await writer.drain()
        assert (await reader.read()).startswith(b"HTTP/1.1 413 ")


async def test_what_is_not_a_request_is_refused(rig):
    await rig.start()
    assert (await all_that_answers(rig, b"\x16\x03\x01")).startswith(b"HTTP/1.1 400 ")
    endless = b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 66_000
    assert (await all_that_answers(rig, endless)).startswith(b"HTTP/1.1 431 ")


async def test_a_connection_that_never_finishes_its_head_is_closed(rig):
    await rig.start()
    rig.servers[0].config.timeout_keep_alive = 0.05
    with contextlib.suppress(ConnectionResetError):
        assert await all_that_answers(rig, b"GET /heal") == b""


async def test_headers_past_the_limit_are_refused_though_they_come_whole(rig):
    await rig.start()
    request = head(BODY, b"Cookie: " + b"x" * 66_000) + BODY
    assert (await all_that_answers(rig, request)).startswith(b"HTTP/1.1 431 ")


@pytest.mark.parametrize("key", [b"key", b"wrong"])
async def test_trailers_have_the_limit_of_headers(rig, key):
    await rig.start()
    chunked = head(key=key).replace(
        b"Content-Length: %d" % len(BODY), b"Transfer-Encoding: chunked"
    )
    async with connection(rig) as (reader, writer):
        writer.write(chunked + b"%x\r\n%b\r\n0\r\n" % (len(BODY), BODY))
        await eventually(
            lambda: any(each.cycle for each in rig.servers[0].server_state.connections)
        )
        writer.write(b"x-trailer: y\r\n" * 4_700)
        assert b"HTTP/1.1 431 " in await reader.read()
