"""The port of `up` takes what a gateway's own takes, and has its limits."""

import asyncio
import socket

import uvicorn

from ace_fleet.launch.http_protocol import WebConnection
from gateway.asgi import respond


async def echo(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    await respond(send, 200, body)


async def exchange(sent):
    listener = socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(echo, http=WebConnection, lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    writer.write(sent)
    try:
        return await asyncio.wait_for(reader.read(), 30)
    finally:
        writer.close()
        server.should_exit = True
        await serving


async def test_a_request_that_offers_http2_keeps_its_body():
    reply = await exchange(
        b"POST / HTTP/1.1\r\nhost: x\r\nconnection: Upgrade, close\r\nupgrade: h2c\r\n"
        b"content-length: 5\r\n\r\nhello"
    )
    assert reply.endswith(b"\r\n\r\nhello")


async def test_a_head_without_end_is_refused():
    reply = await exchange(b"GET / HTTP/1.1\r\nx: ".ljust(65_537, b"a"))
    assert reply.startswith(b"HTTP/1.1 431")
