import logging

import pytest

from tests.gateway.rig import Rig


@pytest.fixture
async def rig(redis_url, secret, caplog):
    async with Rig(redis_url, secret) as rig:
        yield rig
    crashes = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not [each.getMessage() for each in crashes if each.name.startswith("gateway")]
