"""The official clients, pointed at a gateway and set to check each reply against their types."""

import anthropic
import openai
import pytest

STRICT = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
async def engine(rig):
    return await rig.start()


@pytest.fixture
async def claude(rig, engine):
    async with anthropic.AsyncAnthropic(base_url=rig.url, **STRICT) as client:
        yield client


@pytest.fixture
async def gpt(rig, engine):
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", **STRICT) as client:
        yield client
