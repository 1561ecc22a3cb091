"""The gateway as a raw ASGI application: /v1, /healthz and /readyz."""

import asyncio
import random
import time
from types import TracebackType
from typing import Self

import msgspec

from bus.catalog import DevKey
from bus.grant import GRANT_PREFIX, Grants
from bus.link import Link
from bus.secret import Secret
from gateway.apis import APIS, ClientApi
from gateway.asgi import Receive, Scope, Send, respond
from gateway.errors import ApiError
from gateway.exchange import Exchange, refuse
from gateway.job import MAX_MODEL_LENGTH
from gateway.models import model_card, model_list
from gateway.replica import Replica
from gateway.rules import Rulebook
from gateway.sync import Sync


class Gateway:
    """Runs under a server's lifespan, or within `async with` when another application mounts it."""

    def __init__(self, redis_url: str, secret: Secret) -> None:
        self.replica = Replica(secret)
        self._sync = Sync(self.replica, Link(redis_url, secret))
        self._grants = Grants(secret)

    async def __aenter__(self) -> Self:
        self._sync.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        await asyncio.sleep(0)  # requests that the server has just cancelled record their usage
        await self._sync.stop()

    def healthy_endpoints(self, destination: str) -> int:
        endpoints = self.replica.endpoints.of(destination)
        return sum(each.health.up and each.probed.is_set() for each in endpoints)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._http(scope, receive, send)
        elif scope["type"] == "lifespan":
            await receive()
            async with self:
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
        else:
            await send({"type": "websocket.close"})

    async def _http(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, rulebook = scope["path"].rstrip("/"), self.replica.rulebook
        if path == "/healthz" or (path == "/readyz" and rulebook):
            await respond(send, 200, b'{"status":"ok"}')
            return
        route = path.removeprefix("/v1/")
        request_id = f"req_{random.getrandbits(96):024x}"
        id_header = [(b"x-request-id", request_id.encode())]
        try:
            if path != "/readyz":
                _check_route(route, scope["method"])
            if rulebook is None:
                message = "This gateway has no catalog yet. Check that control and Redis are up."
                raise ApiError(503, "not_ready", message, retry_after=1)
            headers = dict(scope["headers"])
            key = self._key(_credential(headers), rulebook)
            if route in APIS:
                exchange = Exchange(self.replica, key, route, request_id, headers, receive, send)
                await exchange.run(rulebook)
                return
            if name := route.partition("/")[2][:MAX_MODEL_LENGTH]:
                answer = model_card(rulebook, self.replica.endpoints, key, name)
            else:
                answer = model_list(rulebook, self.replica.endpoints, key)
            await respond(send, 200, msgspec.json.encode(answer), id_header)
        except ApiError as error:
            await refuse(send, APIS.get(route, ClientApi), error, id_header)

    def _key(self, credential: str, rulebook: Rulebook) -> DevKey:
        if not credential.startswith(GRANT_PREFIX):
            return rulebook.key(credential, time.time())
        if grant := self._grants.redeem(credential, time.time()):
            return grant.key
        message = "This grant is forged or has expired. Control's secret and clock must match ours."
        raise ApiError(401, "invalid_api_key", message)


def _check_route(route: str, method: str) -> None:
    if route in APIS:
        allowed = "POST"
    elif route.partition("/")[0] == "models":
        allowed = "GET"
    else:
        routes = ", ".join(f"/v1/{name}" for name in (*APIS, "models"))
        raise ApiError(404, "unknown_route", f"There is no such route. The gateway has {routes}.")
    if method != allowed:
        raise ApiError(405, "method_not_allowed", f"This route takes {allowed}, not {method}.")


def _credential(headers: dict[bytes, bytes]) -> str:
    scheme, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
    if scheme.lower() != b"bearer" or not token:
        token = headers.get(b"x-api-key", b"")
    return token.strip().decode(errors="replace")
