"""A running control plane, a REST client for it, and what other processes say on the bus."""

import asyncio
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import uvicorn
from django.apps import apps
from django.db import connections

from ace_fleet.asgi import Site
from benchmarks.rig.process import free_port
from bus.cache import Answered, Node, NodeEvent, SendSnapshot, TreeReport
from bus.presence import (
    EndpointStatus,
    EngineStatus,
    GatewayHeartbeat,
    HostedEngine,
    WorkerHeartbeat,
)
from bus.topics import CATALOG, COMMANDS, FLUSHES, GATEWAYS, INDEX, TREES, WORKERS, Heartbeats
from fleet.background import run_background
from fleet.clients.bus import on_bus
from fleet.live.tree_mirrors import TreeMirrors, tree_mirrors
from tests.parts import wait_for

PASSWORD = "a password for tests"
TOKEN = "a-token-for-tests"
OUTSIDE = "http://127.0.0.1:9001"
BACKEND = {"destination": "gpus", "endpoint": OUTSIDE, "model_alias": "llama"}


class Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        vars(tree_mirrors).update(vars(TreeMirrors()))
        self.background = None
        site = Site(self.url, gateway=None, engines_serve=lambda: True)
        config = uvicorn.Config(site, port=self.port, lifespan="off", log_config=None)
        self.uvicorn = uvicorn.Server(config)
        self.thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        self.thread.start()
        wait_for(lambda: self.uvicorn.started)
        return self

    def __exit__(self, *error):
        if self.background and self.background.done():
            self.background.result()
        self.uvicorn.should_exit = True
        self.thread.join()

    def get(self, path, headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", path, headers=headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.read().decode())

    def start_background(self):
        self.background = asyncio.run_coroutine_threadsafe(run_background(self.url), self.loop)

    async def _serve(self):
        self.loop = asyncio.get_running_loop()
        await self.uvicorn.serve()


class Reply(NamedTuple):
    status: int
    body: Any


class Api:
    def __init__(self, port):
        self.port = port

    def call(self, method, path, body=None, token=TOKEN):
        raw = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"/api/v1/{path}", raw, headers)
            reply = connection.getresponse()
            return Reply(reply.status, json.loads(reply.read() or "null"))

    def get(self, path):
        return self._expect(200, "GET", path)

    def list(self, path):
        return self.get(path)["results"]

    def create(self, path, **body):
        return self._expect(201, "POST", path, body)

    def patch(self, path, **body):
        return self._expect(200, "PATCH", path, body)

    def trees(self):
        return {tree["url"]: tree for tree in self.get("cache/tree")["endpoints"]}

    def _expect(self, status, *call):
        reply = self.call(*call)
        assert reply.status == status, reply
        return reply.body


def bus(call):
    return off_loop(on_bus, call)


def off_loop(function, *arguments):
    """Calls on another thread, since Playwright keeps an event loop running on this one."""
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(function, *arguments)
        thread.submit(connections.close_all)
        return done.result()


def catalog():
    return bus(lambda link: link.latest(CATALOG))


def flushes():
    entries = bus(lambda link: link.oldest(FLUSHES, 1000))
    return [(each.destination, each.tenant) for _, batch in entries for each in batch]


def commands():
    return [each for _, batch in bus(lambda link: link.oldest(COMMANDS, 1000)) for each in batch]


def every_row():
    """All that the database holds."""
    return [list(model.objects.values()) for model in apps.get_models()]


def announce(roster, heartbeat):
    lasting = Heartbeats(roster.key, roster.schema, lifetime_seconds=300)
    bus(lambda link: link.announce(lasting, heartbeat.name, heartbeat))


def gateway_sees(name="gateway", queues=(), **status):
    known = {"url": OUTSIDE, "destination": "gpus", "healthy": True, "engine": "vllm"}
    endpoints = (EndpointStatus(**known | status),)
    announce(GATEWAYS, GatewayHeartbeat(name=name, endpoints=endpoints, queues=queues))


def worker_runs(worker, deployment="local", **status):
    engine = HostedEngine(
        name=f"{deployment}-0",
        deployment=deployment,
        model="m",
        device="cpu",
        status=EngineStatus(**status),
    )
    announce(WORKERS, WorkerHeartbeat(name=worker, host="h", engines=(engine,) if status else ()))


def node(node_id, parent=None, tokens=100, **fields):
    usual = {"ref_count": 0, "last_accessed": time.time(), "hits": 0, "tenant": "default"}
    return Node(node_id=node_id, parent=parent, tokens=tokens, **usual | fields)


def event(kind, node_id, tokens=100, **fields):
    usual = {"tenant": "default", "at": time.time()}
    return NodeEvent(kind=kind, node_id=node_id, tokens=tokens, **usual | fields)


class ReportingEngine:
    """Says on the bus what a hosted engine would."""

    url = "http://127.0.0.1:9100"

    def __init__(self, capacity_tokens=1000):
        self.capacity_tokens = capacity_tokens
        self.boot_id = "first"
        self.sequence = 5  # it ran before the observer did

    def join(self, *nodes):
        worker_runs("worker", state="ready", url=self.url)
        self.answer_snapshot_request(*nodes)
        return self

    def answer_snapshot_request(self, *nodes):
        asked = commands().count(SendSnapshot(endpoint=self.url))
        wait_for(lambda: commands().count(SendSnapshot(endpoint=self.url)) > asked)
        self.report(*nodes, whole=True)

    def answer(self, tenant, prompt_tokens, cached_tokens):
        """A gateway tells of one of this engine's replies. The fleet's own has no tenant."""
        counts = {"prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}
        known = {"request_id": "r", "gateway": "g", "endpoint": self.url, "at": time.time()}
        bus(lambda link: link.publish(INDEX, [Answered(**known, **counts, counted_for=tenant)]))

    def report(self, *nodes, **fields):
        report = TreeReport(
            endpoint=self.url,
            boot_id=self.boot_id,
            sequence=self.sequence,
            at=time.time(),
            capacity_tokens=self.capacity_tokens,
            nodes=nodes,
            **fields,
        )
        self.sequence += 1
        bus(lambda link: link.publish(TREES, [report]))
