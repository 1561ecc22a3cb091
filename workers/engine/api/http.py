"""Serve the API over HTTP."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from workers.engine.api.protocol import MAX_BODY_BYTES
from workers.engine.api.service import Service
from workers.engine.errors import RequestError


@asynccontextmanager
async def serve_http(
    service: Service, listener: socket.socket, grace: float
) -> AsyncIterator[None]:
    """On leaving, stops listening and gives running calls `grace` seconds to finish."""
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", partial(_handle, service))
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=grace)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()


async def _handle(service: Service, request: web.BaseRequest) -> web.StreamResponse:
    authorization = request.headers.get("Authorization", "")
    async with service.answer(request.path, authorization, partial(_read, request)) as reply:
        headers = {"Content-Type": reply.head.content_type}
        if reply.head.status == 429:
            headers["Retry-After"] = "1"
        if reply.rest is None:
            return web.Response(status=reply.head.status, headers=headers, body=reply.body)
        response = web.StreamResponse(status=reply.head.status, headers=headers)
        with suppress(ConnectionError):  # the caller hung up
            await response.prepare(request)
            await response.write(reply.body)
            async for events in reply.rest:
                await response.write(events)
        return response


async def _read(request: web.BaseRequest) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is over {MAX_BODY_BYTES >> 20} MB; send a shorter prompt."
        raise RequestError(message, status=413) from None
    except (ConnectionError, web.RequestPayloadError) as error:
        raise RequestError(f"The body did not arrive whole ({error}); send it again.") from None
