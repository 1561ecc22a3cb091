"""The gateway seldom runs the cycle collector, so a request must free its prompt without it."""

import asyncio
import gc
import weakref

import pytest

from gateway.proxy import handler
from tests.gateway.rig import user
from tests.parts import eventually


@pytest.fixture
def jobs(monkeypatch):
    """Those that are still in memory."""
    alive = weakref.WeakSet()

    class ParsedRequest(handler.ParsedRequest):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)

    monkeypatch.setattr(handler, "Job", ParsedRequest)
    monkeypatch.setattr(handler, "WATCH_AFTER_SECONDS", 0)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["reply", "hang-up", "refusal", "drop", "die", "stopped"])
async def test_a_request_leaves_nothing_behind(rig, jobs, ending, stream):
    engine = await rig.start(fault="hang")
    request = asyncio.create_task(rig.chat(user("Hello"), stream=stream))
    await eventually(lambda: engine.active)
    assert len(jobs) == 1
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
    await eventually(lambda: not jobs)
    await rig.http.close()
    await eventually(lambda: connection() is None)
