"""The web process: the control plane, and under `up` the gateway on the same port."""

import asyncio
import gc
import socket
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import click
import uvicorn
from prometheus_client import Metric

from ace_fleet.celery import start_celery
from ace_fleet.environment import require_redis_url, require_secret, start_django
from ace_fleet.launch.listener import local_url
from bus.logs import start_logging
from bus.presence import WorkerHeartbeat
from gateway.apis import ClientApi
from gateway.app import Gateway
from gateway.asgi import Receive, Scope, Send, respond
from gateway.errors import ApiError
from gateway.http_protocol import ON_STOP
from gateway.routes.paths import is_for_gateway
from gateway.server import UVICORN_OPTIONS, allow_open_files
from workers.metrics import worker_families

_NO_GATEWAY = ClientApi.error(
    ApiError(404, "unknown_route", "This is the console's address. Send /v1 to a gateway.")
)


class Site:
    """Hands /v1 straight to the gateway: no Django code lies on a request's way."""

    def __init__(
        self, url: str, gateway: Gateway | None, engines_serve: Callable[[], bool]
    ) -> None:
        from fleet.asgi import application
        from fleet.background import run_background
        from fleet.metrics.scraper import Scraper

        self._scraper = Scraper(self._other_roles)
        self._control: Any = application
        self._run_background = partial(run_background, url)
        self._gateway = gateway
        self._engines_serve = engines_serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            if self._gateway:
                scope["state"][ON_STOP] = self._gateway.state.queues.stop
            await self._live(receive, send)
            return
        if scope["type"] != "http":
            await self._control(scope, receive, send)
            return
        head = scope["path"].partition("/")[2].partition("/")[0]
        if head == "readyz" and not self._engines_serve():
            await respond(send, 503, b'{"status":"waiting for engines"}')
        elif self._gateway and (is_for_gateway(scope) or head == "readyz"):
            await self._gateway(scope, receive, send)
        elif is_for_gateway(scope):
            await respond(send, 404, _NO_GATEWAY)
        elif head == "metrics":
            await self._metrics(scope, send)
        elif head in ("healthz", "readyz"):
            await respond(send, 200, b'{"status":"ok"}')
        else:
            await self._control(scope, receive, send)

    async def _metrics(self, scope: Scope, send: Send) -> None:
        authorization = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
        status, content_type, body, headers = await self._scraper.scrape(authorization)
        await respond(send, status, body, list(headers), content_type)

    def _other_roles(self, workers: list[WorkerHeartbeat]) -> Iterator[Metric]:
        """Under `up`, the one port speaks for all three."""
        if self._gateway:
            yield from self._gateway.metric_families()
            yield from worker_families(workers)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with asyncio.TaskGroup() as tasks:
            background = tasks.create_task(self._run_background())
            # The gateway stops first, so that the observer learns of its last requests.
            async with self._gateway or nullcontext():
                if self._gateway:
                    await self._gateway.wait_for_catalog()
                await send({"type": "lifespan.startup.complete"})
                await receive()
            background.cancel()
        await send({"type": "lifespan.shutdown.complete"})


@click.command()
@click.option("--listener", type=int, required=True, help="An inherited, listening socket.")
@click.option("--gateway", "with_gateway", is_flag=True)
@click.option("--deployment", help="The one whose engines /readyz needs.")
def main(listener: int, with_gateway: bool, deployment: str | None) -> None:
    start_logging("control")
    start_django()
    start_celery()
    allow_open_files()
    gateway = Gateway(require_redis_url(), require_secret()) if with_gateway else None
    started = False

    def engines_serve() -> bool:
        """Whether the engines are ready: all at start-up, and any one afterwards."""
        nonlocal started
        if not (gateway and deployment and (replicas := gateway.state.placed[deployment])):
            return True  # it may have been scaled to none, deleted, or undone by a restore
        if gateway.state.sleeping.state(deployment) == "wakes":
            started = True
            return True  # a load balancer must go on sending the requests that wake it
        healthy = gateway.healthy_endpoints(deployment)
        started = started or healthy >= replicas
        return started and healthy > 0

    # Compressing a large tree's snapshot would stall every stream on this event loop.
    sockets: dict[str, Any] = {"ws_max_size": 65_536, "ws_per_message_deflate": False}
    inherited = socket.socket(fileno=listener)
    site = Site(local_url(inherited), gateway, engines_serve)
    config = uvicorn.Config(site, **sockets, **UVICORN_OPTIONS)
    gc.freeze()  # a full collection over Django's objects would stall every stream
    uvicorn.Server(config).run(sockets=[inherited])


if __name__ == "__main__":
    main()
