"""A client's session id becomes a hold that only its tenant can name, until it is closed."""

import json
from urllib.parse import quote

import pytest

from bus.cache import CloseSession
from bus.catalog import Skills
from bus.engine import DIRECTIVE_FIELD
from bus.topics import COMMANDS
from gateway.prompt.sessions import IDLE_SECONDS, MAX_ID_LENGTH
from tests.gateway.rig import Rig, dev_key
from tests.messages import system, user

ID = "54c1eb09-bc4c-4d2f-98eb-6d2ab2d5e2fe"
CHAT = {"model": "chat", "messages": [user("Hello")], "max_tokens": 9}


@pytest.fixture
async def hold(rig):
    """Sends a request, and gives the session of its directive."""
    engine = await rig.start(owned_by="ace")

    async def send(body, path="chat/completions", key="key"):
        assert (await rig.post(body, path, key=key)).status == 200
        return engine.requests[-1].body[DIRECTIVE_FIELD]["session"]

    return send


async def close(rig, session, key="key"):
    url, headers = f"{rig.url}/v1/sessions/{quote(session, safe='')}", {"x-api-key": key}
    async with rig.http.delete(url, headers=headers) as response:
        return response.status, await response.json()


async def test_every_api_names_the_same_session(hold):
    expected = await hold({**CHAT, "session_id": ID})
    assert expected["seconds"] == IDLE_SECONDS
    assert ID not in expected["name"]
    for path, body in [
        ("chat/completions", {**CHAT, "prompt_cache_key": ID}),
        ("chat/completions", {**CHAT, "prompt_cache_key": "shared", "session_id": ID}),
        ("completions", {"model": "chat", "prompt": "Once", "prompt_cache_key": ID}),
        ("responses", {"model": "chat", "input": "Hello", "prompt_cache_key": ID}),
        ("messages", {**CHAT, "session_id": ID}),
        ("messages", {**CHAT, "metadata": {"user_id": json.dumps({"session_id": ID})}}),
        ("messages", {**CHAT, "metadata": {"user_id": f"user_1f_account__session_{ID}"}}),
    ]:
        assert await hold(body, path) == expected, body
    assert await hold({**CHAT, "session_id": 7}) == await hold({**CHAT, "session_id": "7"})


async def test_without_an_id_nothing_is_held(hold):
    assert await hold({**CHAT, "session_id": None, "prompt_cache_key": ""}) is None
    assert await hold({**CHAT, "metadata": {"user_id": "ada"}}, "messages") is None
    assert await hold({**CHAT, "metadata": {"user_id": None}}, "messages") is None
    assert await hold({**CHAT, DIRECTIVE_FIELD: {"session": {"name": "theirs"}}}) is None


async def test_a_session_never_widens_a_keys_skills(rig, hold):
    off, static = Skills(False, False), Skills(True, False)
    await rig.publish(keys=(dev_key("off", skills=off), dev_key("static", 2, skills=static)))
    body = {"model": "chat", "messages": [system("Be brief."), user("Hi")], "session_id": ID}
    assert await hold(body, key="off") is None
    assert await hold(body, key="static")
    assert rig.engines[0].requests[-1].body[DIRECTIVE_FIELD]["reuse_marks"] == 1


async def test_a_session_is_closed_by_any_key_of_its_tenant_and_by_no_other(rig, hold):
    await rig.publish(keys=(dev_key(), dev_key("mate", 2), dev_key("other", 3, tenant="other")))
    session = "chats/é 1"
    name = (await hold({**CHAT, "session_id": session, "cache_salt": "narrow"}))["name"]
    assert (await hold({**CHAT, "session_id": session}, key="other"))["name"] != name

    closed = (200, {"id": session, "object": "session", "deleted": True})
    assert await close(rig, session, "other") == closed
    assert await rig.link.latest(COMMANDS) != CloseSession(name=name)
    assert await close(rig, session, "mate") == closed
    assert await rig.link.latest(COMMANDS) == CloseSession(name=name)
    assert (await close(rig, session, "stranger"))[0] == 401


async def test_a_bad_id_is_refused_by_name(rig):
    await rig.start()
    for bad in ({"a": 1}, 1.5, "x" * (MAX_ID_LENGTH + 1)):
        answer = await rig.chat(prompt_cache_key=bad)
        assert (answer.status, answer.json["error"]["param"]) == (400, "prompt_cache_key")
    assert (await close(rig, ""))[0] == 400


async def test_without_redis_requests_are_served_and_a_close_says_that_it_failed(own_redis, secret):
    async with Rig(own_redis.url, secret) as rig:
        await rig.start()
        own_redis.stop()
        status, body = await close(rig, ID)
        assert (status, "still open" in body["error"]["message"]) == (503, True)
        assert (await rig.chat(session_id=ID)).status == 200
