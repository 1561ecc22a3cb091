"""The gateway seldom runs the cycle collector, so a request must free its prompt without it."""

import asyncio
import gc
import weakref

import pytest

from gateway.proxy import client, handler
from tests.gateway.rig import user
from tests.parts import eventually


@pytest.fixture
def requests(monkeypatch):
    """The parsed requests that are still in memory."""
    alive, parse = weakref.WeakValueDictionary(), handler.parse_request

    def parse_request(head, *arguments):
        request = alive[head.request_id] = parse(head, *arguments)
        return request

    monkeypatch.setattr(handler, "parse_request", parse_request)
    monkeypatch.setattr(client, "WATCH_AFTER_SECONDS", 0)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["reply", "hang-up", "refusal", "drop", "die", "stopped"])
async def test_a_request_leaves_nothing_behind(rig, requests, ending, stream):
    engine = await rig.start(fault="hang")
    request = asyncio.create_task(rig.chat(user("Hello"), stream=stream))
    await eventually(lambda: engine.active)
    assert len(requests) == 1
    connection = weakref.ref(*rig.servers[0].server_state.connections)
    if ending == "hang-up":
        request.cancel()
    elif ending == "stopped":
        await engine.stop()
    else:
        engine.fault = ending
        engine.resume.set()
    await asyncio.wait([request])
    if ending == "refusal":
        engine.refusal = (400, {"error": "no"})
        assert (await rig.chat(stream=stream)).status == 400
    await eventually(lambda: not requests)
    await rig.http.close()
    await eventually(lambda: connection() is None)
