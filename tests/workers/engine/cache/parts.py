"""Benches with lower tiers, and a socket through which other benches can pull."""

from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from radix_cache import COMPRESSED, FULL, STATE, WINDOW
from tests.workers.engine.bench import EVERYTHING, KINDS, words
from workers.engine.cache.peers.messages import PATH
from workers.engine.errors import RequestError

ROOMY = {FULL: 8192, WINDOW: 8192, STATE: 128, COMPRESSED: 2048}

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def reuse(**fields):
    return replace(EVERYTHING, **fields)


def tiers_of(bench, namespace=EVERYTHING.namespace):
    return {row.tier for row in bench.cache.tree.snapshot() if row.namespace == namespace}


async def flood(bench, prompts=16):
    """Another tenant's prompts, which push all that they can off the device."""
    for unique in range(prompts):
        await bench.run(words(10 + unique, bench.cache.capacity // 4), reuse=reuse(namespace="f:f"))


@asynccontextmanager
async def served(bench, tamper=lambda answer: answer):
    async def answer(request):
        try:
            return web.Response(body=tamper(await bench.cache.export(await request.read())))
        except RequestError as error:
            return web.Response(status=error.status, text=str(error))

    app = web.Application()
    app.router.add_post(PATH, answer)
    async with TestServer(app) as server:
        yield str(server.make_url(""))
