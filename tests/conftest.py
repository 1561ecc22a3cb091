"""Real parts that tests of every package share."""

import gc
import os

import pytest
import redis

from ace_fleet.launch.redis_server import find_redis_server
from bus.link import Link
from bus.secret import Secret
from tests.parts import MODEL, SECRET_KEY, RedisServer

os.environ["ACE_SECRET_KEY"] = SECRET_KEY


def pytest_collection_finish():
    """torch, transformers and Django are imported by now; walking them would stall event loops."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_redis():
    with RedisServer(find_redis_server()) as server:
        yield server


@pytest.fixture
def own_redis():
    """A Redis that the test may stop and start."""
    with RedisServer(find_redis_server()) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    """An empty Redis."""
    with redis.Redis.from_url(shared_redis.url) as client:
        client.flushall()
    return shared_redis.url


@pytest.fixture(scope="session")
def secret():
    return Secret(SECRET_KEY)


@pytest.fixture
async def link(redis_url, secret):
    async with Link(redis_url, secret) as link:
        yield link


@pytest.fixture(scope="session")
def model_folder():
    """Fetched as an engine would, so a cached model needs no network."""
    from benchmarks.rig.hub_model import fetch_model

    return fetch_model(MODEL)
