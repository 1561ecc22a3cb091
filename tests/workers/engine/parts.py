"""An engine in a process of its own, as a worker would start it, and calls to it."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import aiohttp
import grpc
import msgspec

from bus.catalog import EngineOptions, Placement
from bus.engine import GRPC_METHOD, Launch
from bus.presence import EngineStatus
from bus.secret import Secret
from tests.messages import user
from tests.parts import SECRET_KEY

TOKEN = Secret(SECRET_KEY).engine_token
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
CHAT = "/v1/chat/completions"
DEPLOYMENT = "under-test"


class EngineProcess:
    def __init__(self, model, redis_url, *, kv_tokens=4096, port=0, environment=None):
        options = EngineOptions(kv_tokens=kv_tokens, dtype="float32")
        placement = Placement(
            name="one", deployment=DEPLOYMENT, worker="here", model=str(model), options=options
        )
        launch = msgspec.json.encode(Launch(placement=placement, port=port)).decode()
        self.redis_url = redis_url
        self.statuses = []
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "workers.engine", launch],
            stdout=subprocess.PIPE,
            env=os.environ | {"REDIS_URL": redis_url} | (environment or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.communicate()

    def until(self, state):
        for line in self.process.stdout:
            self.statuses.append(msgspec.json.decode(line, type=EngineStatus))
            if self.statuses[-1].state == state:
                return self.statuses[-1]
        raise AssertionError(f"The engine ended before it was {state}: {self.statuses}")

    @property
    def status(self):
        return self.statuses[-1]

    def session(self):
        return aiohttp.ClientSession(self.status.url, headers=HEADERS)

    async def post(self, body, path=CHAT):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with self.session() as session, session.post(path, data=raw) as response:
            return response.status, await response.json()

    async def ask(self, messages, cache=None, **fields):
        status, reply = await self.post(chat(messages, cache, **fields))
        assert status == 200, reply
        return reply


def chat(messages, cache=None, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 4} | fields
    return body if cache is None else body | {"ace_cache": cache}


def endless(cache=None, **fields):
    """A request that runs until the window is full, unless it is aborted."""
    return chat([user("Go on.")], cache, max_tokens=None, ignore_eos=True, **fields)


def directive(namespace, **fields):
    return {"namespace": namespace, "tenant": namespace} | fields


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt_tokens(reply):
    return reply["usage"]["prompt_tokens"]


@asynccontextmanager
async def grpc_call(engine, message, token=TOKEN):
    target = engine.status.grpc_url.removeprefix("grpc://")
    async with grpc.aio.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", f"Bearer {token}")]
        yield channel.unary_stream(GRPC_METHOD)(message, metadata=metadata)
