"""A stream with nothing to pass on gets keep-alives, which each official client ignores."""

import asyncio

import anthropic
import openai
import pytest

from gateway.proxy import client
from tests.messages import user
from tests.parts import eventually

BODIES = {
    "chat/completions": ({"messages": [user("Hello")]}, b": keep-alive\n\n"),
    "messages": ({"messages": [user("Hello")], "max_tokens": 9}, b"event: ping\n"),
    "responses": ({"input": "Hello"}, b"event: response.in_progress\n"),
}


@pytest.fixture(autouse=True)
def short_interval(monkeypatch):
    monkeypatch.setattr(client, "KEEP_ALIVE_SECONDS", 0.06)


@pytest.fixture
async def slow_engine(engine):
    """It starts each reply after a few keep-alives."""
    engine.fault = "hang"

    async def resume():
        await eventually(lambda: engine.active)
        await asyncio.sleep(0.2)
        engine.resume.set()

    resuming = asyncio.create_task(resume())
    yield engine
    resuming.cancel()


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("fault", ["hang", "stall"])
async def test_keep_alives_come_before_the_first_token_and_between_two(rig, engine, path, fault):
    engine.fault = fault
    body, keep_alive = BODIES[path]
    async with rig.open({"model": "chat", "stream": True, **body}, path) as response:
        assert response.headers["x-ace-endpoint"] == engine.url
        for _ in range(3):
            await response.content.readuntil(keep_alive)
        engine.resume.set()
        assert b" engine." in await response.read()
    assert (await rig.usage(1))[0].status == 200


async def test_anthropics_client_reads_past_pings(claude, slow_engine):
    async with claude.messages.stream(model="chat", max_tokens=9, messages=[user("Hi")]) as stream:
        assert await stream.get_final_text() == slow_engine.reply


async def test_openais_client_reads_past_keep_alives(gpt, slow_engine):
    async with gpt.responses.stream(model="chat", input="Hi") as stream:
        numbers = [event.sequence_number async for event in stream]
        assert (await stream.get_final_response()).output_text == slow_engine.reply
    assert numbers == list(range(len(numbers)))


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_a_late_refusal_is_an_error_event_with_the_same_code(rig, gpt, slow_engine, api):
    slow_engine.refusal = (401, {})
    if api == "chat":
        stream = await gpt.chat.completions.create(model="chat", messages=[user("Hi")], stream=True)
    else:
        stream = await gpt.responses.create(model="chat", input="Hi", stream=True)
    with pytest.raises(openai.APIError) as raised:
        [event async for event in stream]
    assert raised.value.code == "engine_refused_key"
    assert (await rig.usage(1))[0].status == 502


async def test_a_late_refusal_keeps_its_type_in_the_messages_api(claude, slow_engine):
    slow_engine.refusal = (429, {"message": "The queue is full."})
    with pytest.raises(anthropic.APIStatusError, match="rate_limit_error"):
        async with claude.messages.stream(model="chat", max_tokens=9, messages=[user("Hi")]) as it:
            await it.until_done()


async def test_a_plain_reply_waits_for_its_status(rig, slow_engine):
    slow_engine.refusal = (400, {"message": "No."})
    assert (await rig.chat()).status == 400
