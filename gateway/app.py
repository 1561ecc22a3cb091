"""The gateway as a raw ASGI application: /v1, /healthz, /readyz and /metrics."""

import asyncio
import random
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import msgspec
from prometheus_client import Metric

from bus.grant import GRANT_PREFIX, Grants
from bus.link import Link
from bus.metrics import REFUSED, exposition, may_scrape
from bus.secret import Secret
from gateway.apis import APIS, ClientApi
from gateway.asgi import Receive, Scope, Send, respond
from gateway.errors import ApiError
from gateway.http_protocol import ON_STOP
from gateway.metrics.families import families
from gateway.metrics.siblings import Siblings
from gateway.proxy.client import Client, Outcome, refusal
from gateway.proxy.handler import RequestHandler
from gateway.proxy.recorder import Recorder
from gateway.proxy.router import Router
from gateway.request import RequestHead
from gateway.routes import cors
from gateway.routes.local import LocalRoutes
from gateway.routes.paths import check_route, route_of
from gateway.routing.rules import RoutingTable
from gateway.settings import Settings
from gateway.state import GatewayState
from gateway.store import Store
from gateway.sync import SHUTDOWN_FLUSH_SECONDS, Sync
from gateway.tracing import trace_of

FIRST_CATALOG_SECONDS = 5.0


class Gateway:
    """Runs under a server's lifespan, or within `async with` when another application mounts it."""

    def __init__(self, redis_url: str, secret: Secret, siblings_folder: Path | None = None) -> None:
        """Processes that share a port are given one `siblings_folder`."""
        self.state = state = GatewayState(secret)
        self._router = Router(state.endpoints, state.index, state.in_flight)
        self._recorder = Recorder(state)
        self._link = Link(redis_url, secret)
        self._sync = Sync(self.state, self._link)
        self._settings = settings = Settings.from_environment()
        self._store = Store(self._link, secret, settings.stored_bytes, settings.stored_seconds)
        self._local_routes = LocalRoutes(state, self._link, self._store)
        self._siblings = siblings_folder and Siblings(
            siblings_folder, lambda: exposition(self.metric_families()).body
        )
        self._grants = Grants(secret)

    async def __aenter__(self) -> Self:
        self._sync.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        await asyncio.sleep(0)  # requests that the server has just cancelled record their usage
        await self._store.close(SHUTDOWN_FLUSH_SECONDS)
        await self._sync.stop()

    async def wait_for_catalog(self) -> None:
        """Call it before taking connections. It gives up, so that /readyz can say what is wrong."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_CATALOG_SECONDS):
                await self.state.has_catalog.wait()

    def healthy_endpoints(self, destination: str) -> int:
        endpoints = self.state.endpoints.of(destination)
        return sum(each.health.up and each.probed.is_set() for each in endpoints)

    def metric_families(self) -> Iterable[Metric]:
        return families(self.state)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._http(scope, receive, send)
        elif scope["type"] == "lifespan":
            scope["state"][ON_STOP] = self.state.queues.stop
            await receive()
            async with self, self._siblings.joined() if self._siblings else nullcontext():
                await self.wait_for_catalog()
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "websocket.close"})

    async def _http(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, routing_table = scope["path"].rstrip("/"), self.state.routing_table
        if path == "/healthz" or (path == "/readyz" and routing_table):
            await respond(send, 200, b'{"status":"ok"}')
            return
        headers = dict(scope["headers"])
        if path == "/metrics":
            await self._scrape(headers, send)
            return
        route, origins = route_of(path), self._settings.origins
        send = cors.allowing_origin(send, headers, origins)
        client = Client(receive, send, f"req_{random.getrandbits(96):024x}")
        try:
            if cors.is_preflight(scope["method"], headers):
                await cors.answer_preflight(send, headers, origins)
                return
            if path != "/readyz":
                check_route(path, route, scope["method"])
            if routing_table is None:
                message = "This gateway has no catalog yet. Check that control and Redis are up."
                raise ApiError(503, "not_ready", message, retry_after=1)
            head = self._authenticate(route, headers, client, routing_table)
            if route in APIS:
                store = self._store.of(head.tenant.namespace)
                handler = RequestHandler(
                    self.state, self._router, self._recorder, store, head, client
                )
                await handler.run(routing_table)
                return
            answer = await self._local_routes.answer(route, scope, head.key, routing_table)
            await client.finish(Outcome(200, msgspec.json.encode(answer)))
        except ApiError as error:
            if path != "/readyz":
                self._recorder.counters.add_refusal(route if route in APIS else "", error.status)
            await client.finish(refusal(APIS.get(route, ClientApi), error))

    async def _scrape(self, headers: dict[bytes, bytes], send: Send) -> None:
        authorization = headers.get(b"authorization", b"").decode(errors="replace")
        if not may_scrape(authorization, self.state.token_digests):
            scrape = REFUSED
        elif self._siblings:
            scrape = exposition(())._replace(body=await self._siblings.page())
        else:
            scrape = exposition(self.metric_families())
        await respond(send, scrape.status, scrape.body, scrape.headers, scrape.content_type)

    def _authenticate(
        self, route: str, headers: dict[bytes, bytes], client: Client, routing_table: RoutingTable
    ) -> RequestHead:
        credential, grant, now = _credential(headers), None, time.time()
        if credential.startswith(GRANT_PREFIX):
            grant = self._grants.redeem(credential, now)
            if grant is None:
                message = (
                    "This grant is forged or has expired. Control's secret and clock must match "
                    "ours."
                )
                raise ApiError(401, "invalid_api_key", message)
            client.request_id = client.request_id.replace("req_", grant.id_prefix)
        key = grant.key if grant else routing_table.key(credential, now)
        return RequestHead(
            request_id=client.request_id,
            path=route,
            headers=headers,
            key=key,
            tenant=(grant and grant.tenant) or routing_table.tenant(key),
            grant=grant,
            routing_table=routing_table,
            trace=trace_of(headers),
            arrived_at=now,
        )


def _credential(headers: dict[bytes, bytes]) -> str:
    scheme, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
    if scheme.lower() != b"bearer" or not token:
        token = headers.get(b"x-api-key", b"")
    return token.strip().decode(errors="replace")
