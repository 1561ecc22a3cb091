"""A worker's own port: /healthz, /readyz and /metrics."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from bus.metrics import REFUSED, exposition, may_scrape
from workers.agent import WorkerAgent
from workers.metrics import worker_families


@asynccontextmanager
async def monitored(agent: WorkerAgent, listener: socket.socket) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readiness(request: web.Request) -> web.Response:
        if agent.catalog is None:
            return web.json_response({"status": "waiting for a catalog"}, status=503)
        return await health(request)

    async def metrics(request: web.Request) -> web.Response:
        digests = agent.catalog.token_digests if agent.catalog else ()
        allowed = may_scrape(request.headers.get("Authorization", ""), digests)
        scrape = exposition(worker_families([agent.heartbeat()])) if allowed else REFUSED
        pairs = ((b"content-type", scrape.content_type), *scrape.headers)
        headers = {name.decode(): value.decode() for name, value in pairs}
        return web.Response(status=scrape.status, body=scrape.body, headers=headers)

    app = web.Application()
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)
    app.router.add_get("/metrics", metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
