"""The gateway as a process of its own: what it imports, and how it starts and ends."""

import asyncio
import contextlib
import os
import signal
import sys

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig.process import free_port
from bus.secret import credential_digest
from bus.topics import GATEWAYS
from tests.messages import user
from tests.parts import eventually, listens

STREAM = {"model": "chat", "messages": [user("Hello")], "stream": True}
PROGRAM = """
import atexit, signal, sys
from gateway import server

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
atexit.register(lambda: print(*sys.modules))
server.UVICORN_OPTIONS["timeout_graceful_shutdown"] = {grace}
server.serve("127.0.0.1", {port}, {processes})
"""


@contextlib.asynccontextmanager
async def gateway_process(rig, processes=1, grace=30):
    port = free_port()
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        PROGRAM.format(port=port, processes=processes, grace=grace),
        env={**os.environ, "REDIS_URL": rig.redis_url},
        stdout=asyncio.subprocess.PIPE,
    )
    rig.urls.append(f"http://127.0.0.1:{port}")

    async def all_have_the_catalog():
        versions = [heartbeat.catalog_version for heartbeat in await rig.link.present(GATEWAYS)]
        return versions == [rig.catalog.version] * processes and listens(port)

    try:
        await eventually(all_have_the_catalog, seconds=120)
        yield process, port
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def test_it_serves_without_torch_or_django_and_finishes_its_streams_at_sigterm(rig):
    engine = await rig.start(gateways=0, fault="stall")
    async with gateway_process(rig) as (process, port), rig.open(STREAM) as response:
        process.send_signal(signal.SIGTERM)
        await eventually(lambda: not listens(port))
        engine.resume.set()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
        modules = {name.split(b".")[0] for name in (await process.stdout.read()).split()}

    assert b"gateway" in modules
    assert not modules & {b"torch", b"django", b"celery"}
    assert [record.status for record in await rig.usage(1)] == [200]
    assert await rig.link.present(GATEWAYS) == []


async def test_a_stream_that_never_ends_does_not_hold_up_shutdown(rig):
    engine = await rig.start(gateways=0, fault="stall")
    async with gateway_process(rig, grace=1) as (process, _), rig.open(STREAM) as response:
        process.send_signal(signal.SIGINT)
        with pytest.raises(aiohttp.ClientError):
            await response.read()
        await process.communicate()
    await eventually(lambda: engine.cancelled == 1)
    assert [record.status for record in await rig.usage(1)] == [499]


async def test_several_processes_share_one_port_and_one_scrape(rig):
    await rig.start(gateways=0)
    await rig.publish(token_digests=(credential_digest("token"),))
    async with gateway_process(rig, processes=2):
        answers = await asyncio.gather(*(rig.chat() for _ in range(20)))
        pages = await asyncio.gather(*(rig.get("/metrics", "token") for _ in range(4)))
    for page in pages:
        families = {each.name: each for each in text_string_to_metric_families(page.body.decode())}
        assert sum(each.value for each in families["ace_gateway_requests"].samples) == 20
        processes = [each.labels for each in families["ace_gateway_retries"].samples]
        assert processes == [{"process": "0"}, {"process": "1"}]
    assert {answer.status for answer in answers} == {200}
    assert len(await rig.usage(20)) == 20
    assert await rig.link.present(GATEWAYS) == []
