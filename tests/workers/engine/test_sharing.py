"""One user against another on a running engine, called directly and through a gateway."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest

from bus.cache import Flow
from bus.catalog import Destination
from tests.gateway.rig import dev_key
from tests.messages import user
from tests.workers.engine.parts import CHAT, HEADERS, chat, directive, endless

KEYS = {"busy": dev_key("busy", 1, "acme"), "other": dev_key("other", 2, "acme")}
HI = chat([user("Hi")])


@pytest.fixture(params=["directly", "through a gateway"])
async def send(request, engine, rig):
    """Opens a request for one of KEYS."""
    if request.param == "through a gateway":
        pool = Destination(name="pool", endpoints=(engine.status.url,), engine="ace")
        await rig.publish(keys=tuple(KEYS.values()), destinations=(pool,))
        await rig.add_gateway()
        yield lambda key, body: rig.open(body | {"model": "chat"}, key=key)
        assert rig.gateways[0].healthy_endpoints("pool") == 1
        return

    def directly(key, body):
        cache = directive("acme", flow=Flow(key=KEYS[key].id))
        return session.post(CHAT, json=body | {"ace_cache": cache})

    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        engine.status.url, headers=HEADERS, connector=unlimited
    ) as session:
        yield directly


async def answered(send, key, body):
    async with asyncio.timeout(60), send(key, body) as response:
        assert response.status == 200, await response.text()
        await response.read()


async def test_a_key_does_not_wait_for_anothers_flood(send):
    bodies = (chat([user(f"Task {n}")], max_tokens=30, ignore_eos=True) for n in range(256))
    flood = [asyncio.create_task(answered(send, "busy", body)) for body in bodies]
    await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
    await answered(send, "other", HI)
    assert sum(not task.done() for task in flood) >= 128
    for task in flood:
        task.cancel()
    await asyncio.wait(flood)


async def test_a_key_does_not_wait_for_anothers_choices(send):
    async with AsyncExitStack() as streams:
        for _ in range(4):
            body = endless(n=16, stream=True)
            assert (await streams.enter_async_context(send("busy", body))).status == 200
        await answered(send, "other", HI)


async def test_a_small_request_passes_a_large_one_which_is_served_later(send):
    long = chat([user("one " * 500)], max_tokens=None, ignore_eos=True, stream=True)
    async with send("busy", long):
        large = asyncio.create_task(answered(send, "busy", chat([user("two " * 3900)])))
        for _ in range(3):
            await answered(send, "other", HI)
        assert not large.done()
    await large
