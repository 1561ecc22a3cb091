"""A mock engine with a small cache, which publishes KV events over ZeroMQ as vLLM does.

A request's field `events` sets what becomes of its step: `dropped` is only kept for a replay,
`forgotten` is not even that, `untagged` names no request, and `garbled` cannot be decoded.
"""

import asyncio
import json
from itertools import count

import zmq
import zmq.asyncio

from tests.mock_engine import BLOCK_TOKENS, CHARACTERS_PER_TOKEN, MockEngine, render
from tests.workers.kv_events.events import payload, removed, stored

CAPACITY = 2048


class PublishingEngine(MockEngine):
    @classmethod
    def started_with(cls, arguments):
        def value(flag):
            return arguments[arguments.index(flag) + 1]

        metrics = f'vllm:cache_config_info{{kv_cache_size_tokens="{CAPACITY}"}} 1'
        engine = cls(port=int(value("--port")), capacity_tokens=CAPACITY)
        engine.pages["/metrics"] = 200, metrics
        engine.config = json.loads(value("--kv-events-config"))
        return engine

    async def start(self):
        self._steps, self._sequence = {}, count()
        self._publisher = zmq.Context.instance().socket(zmq.PUB)
        self._publisher.bind(self.config["endpoint"])
        self._replays = asyncio.create_task(self._replay())
        await super().start()

    async def _replay(self):
        socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        socket.bind(self.config["replay_endpoint"])
        while True:
            client, _, first = await socket.recv_multipart()
            steps = [step for step in self._steps.items() if step[0] >= first]
            for step in (*steps, (b"\xff" * 8, b"")):
                await socket.send_multipart([client, b"", b"", *step])

    def _prefill(self, received):
        body, before = received.body, set(self.cache.blocks)
        usage = super()._prefill(received)
        text, size = render(body), BLOCK_TOKENS * CHARACTERS_PER_TOKEN
        chain = [hash(body.get("cache_salt"))]
        for start in range(0, len(text) - size + 1, size):
            chain.append(hash((chain[-1], text[start : start + size])))
        known = received.cached_tokens // BLOCK_TOKENS
        fate = body.get("events")
        events = [removed(block) for block in before - set(self.cache.blocks)]
        if new := chain[known + 1 :]:
            tag = None if fate == "untagged" else body.get("session_id")
            salts = [[body.get("cache_salt")]]
            events.append(stored(new, chain[known] if known else None, tag, extra_keys=salts))
        sequence = next(self._sequence).to_bytes(8, "big")
        step = b"\x93\x00\x91\x92\x01\x02\x00" if fate == "garbled" else payload(*events)
        if fate != "forgotten":
            self._steps[sequence] = step
        if fate not in ("dropped", "forgotten"):
            self._publisher.send_multipart([b"", sequence, step])
        return usage
