"""Gateways on real sockets, with mock engines behind them and a catalog in Redis."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from itertools import count

import aiohttp
import uvicorn
from msgspec import structs

from benchmarks.rig.process import free_port
from bus.catalog import Catalog, Destination, DevKey, Rule
from bus.link import Link
from bus.secret import credential_digest
from bus.topics import CATALOG, MISS_EVIDENCE, USAGE
from gateway.app import Gateway
from gateway.http_protocol import HttpProtocol
from tests.messages import user
from tests.mock_engine import MockEngine
from tests.parts import eventually


def dev_key(name="key", id=1, tenant="default", **fields):
    """A key whose secret is its name."""
    return DevKey(id=id, name=name, digest=credential_digest(name), tenant=tenant, **fields)


def prose(seed, characters):
    """Text that begins differently for each seed."""
    words = "".join(f"{seed} word {number}. " for number in range(characters // 8 + 1))
    return words[:characters]


@dataclass
class Answer:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def endpoint(self):
        return self.headers["x-ace-endpoint"]

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def cached(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    @property
    def events(self):
        """The data of each event, parsed unless it is [DONE]."""
        data = [line[5:].strip() for line in self.body.split(b"\n") if line.startswith(b"data:")]
        return [each.decode() if each == b"[DONE]" else json.loads(each) for each in data]


class _Server(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


class Rig(contextlib.AsyncExitStack):
    """`await rig.start(engines=2)` gives alias "chat", destination "pool" and the key "key"."""

    def __init__(self, redis_url, secret):
        super().__init__()
        self.redis_url, self.secret = redis_url, secret
        self.engines, self.gateways, self.servers, self.urls = [], [], [], []
        self._serving = []
        self.catalog = Catalog(
            keys=(dev_key(),), rules=(Rule(id=1, model_alias="chat", destination="pool"),)
        )
        self._versions = count(1)

    async def __aenter__(self):
        await super().__aenter__()
        self.link = await self.enter_async_context(Link(self.redis_url, self.secret))
        self._engines = await self.enter_async_context(contextlib.AsyncExitStack())
        self.push_async_callback(self._stop_servers)
        connector = aiohttp.TCPConnector(limit=0)
        self.http = await self.enter_async_context(aiohttp.ClientSession(connector=connector))
        return self

    @property
    def url(self):
        return self.urls[0]

    @property
    def state(self):
        return self.gateways[0].state

    async def start(self, engines=1, gateways=1, destination=None, **engine_options):
        for _ in range(engines):
            await self.add_engine(**engine_options)
        urls = tuple(engine.url for engine in self.engines)
        pool = Destination(name="pool", endpoints=urls, **(destination or {}))
        await self.publish(destinations=(pool,))
        for _ in range(gateways):
            await self.add_gateway()
        return self.engines[0] if self.engines else None

    async def add_engine(self, **options):
        self.engines.append(await self._engines.enter_async_context(MockEngine(**options)))
        return self.engines[-1]

    async def add_gateway(self, wait=True):
        gateway, port = Gateway(self.redis_url, self.secret), free_port()
        config = uvicorn.Config(
            gateway,
            port=port,
            log_config=None,
            ws="none",
            http=HttpProtocol,
            timeout_graceful_shutdown=1,
        )
        server = _Server(config)
        self.servers.append(server)
        self._serving.append(asyncio.create_task(server.serve()))
        self.gateways.append(gateway)
        self.urls.append(f"http://127.0.0.1:{port}")
        await eventually(lambda: server.started)
        if wait:
            await self._in_force()
        return gateway

    async def publish(self, **changes):
        """Changes the catalog, and waits until every gateway has it."""
        self.catalog = structs.replace(self.catalog, version=str(next(self._versions)), **changes)
        await self.link.publish(CATALOG, [self.catalog])
        await self._in_force()

    def open(self, body, path="chat/completions", key="key", via=0, headers=None):
        """The request, for `async with`. Bytes are sent as they are."""
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        return self.http.post(f"{self.urls[via]}/v1/{path}", data=data, headers=headers)

    async def post(self, body, path="chat/completions", **options):
        async with self.open(body, path, **options) as response:
            return Answer(response.status, response.headers, await response.read())

    async def get(self, path, key="key"):
        return await self.call("GET", path, key)

    async def call(self, method, path, key="key", via=0, headers=None, **options):
        headers = {"Authorization": f"Bearer {key}", **(headers or {})}
        url = self.urls[via] + path
        async with self.http.request(method, url, headers=headers, **options) as response:
            return Answer(response.status, response.headers, await response.read())

    async def chat(self, *messages, key="key", via=0, model="chat", **fields):
        body = {"model": model, "messages": list(messages or [user("Hello")]), **fields}
        return await self.post(body, key=key, via=via)

    def engine_at(self, url):
        return next(engine for engine in self.engines if engine.url == url)

    def status_of(self, engine):
        return next(each for each in self.state.heartbeat().endpoints if each.url == engine.url)

    async def usage(self, at_least):
        """The records in Redis, once there are this many. One that came twice counts once."""

        async def records():
            entries = await self.link.oldest(USAGE, 1000)
            found = list(dict.fromkeys(each for _, batch in entries for each in batch))
            return found if len(found) >= at_least else None

        return await eventually(records)

    async def served(self, answer):
        """What the observer is told of this answer's request."""

        async def found():
            log = [
                each for _, batch in await self.link.oldest(MISS_EVIDENCE, 1000) for each in batch
            ]
            return next((e for e in log if e.request_id == answer.headers["x-request-id"]), None)

        return await eventually(found)

    async def _in_force(self):
        def settled(state):
            in_force = state.heartbeat().catalog_version == self.catalog.version
            return in_force and all(endpoint.probed.is_set() for endpoint in state.endpoints)

        await eventually(lambda: all(settled(gateway.state) for gateway in self.gateways))

    async def _stop_servers(self):
        for server in self.servers:
            server.should_exit = True
        await asyncio.gather(*self._serving)
