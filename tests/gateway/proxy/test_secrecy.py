"""An engine's key stays with the gateway, and a tenant's cache with the tenant."""

import json
import logging
from array import array
from urllib.parse import quote

import pytest

from bus.catalog import Skills
from bus.engine import DIRECTIVE_FIELD
from gateway.endpoints.health import CONSECUTIVE_FAILURES
from tests.gateway.rig import dev_key, prose
from tests.messages import system, user
from tests.parts import eventually

KEY = 'sk-Upstream/S3cr3t+"key"=='
ECHOES = [KEY, quote(KEY, safe=""), json.dumps(KEY).replace("/", "\\/").replace("+", "\\u002B")]
ERROR = {"error": {"message": "Rejected " + " or ".join(ECHOES)}}
FIRST_EVENT = b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'
ERROR_EVENT = b"data: %b\n\n" % json.dumps(ERROR).encode()
FAILURES = [
    *({"refusal": (status, ERROR)} for status in (200, 302, 400, 401, 500)),
    {"refusal": (422, {"detail": [{"input": KEY}]})},
    {"script": [ERROR_EVENT]},
    {"script": [FIRST_EVENT, ERROR_EVENT[:50], ERROR_EVENT[50:]]},
]


async def test_a_key_that_an_engine_echoes_reaches_no_client_page_or_log(rig, caplog):
    caplog.set_level(logging.DEBUG, "gateway")
    engine = await rig.start(destination={"encrypted_api_key": rig.secret.encrypt(KEY)})
    body = {"model": "chat", "messages": [user("Hi")], "max_tokens": 9}
    for failure in FAILURES:
        engine.refusal, engine.script = failure.get("refusal"), failure.get("script")
        for path in ("chat/completions", "messages"):
            answer = await rig.post({**body, "stream": bool(engine.script)}, path)
            assert b"error" in answer.body
            assert "S3cr3t" not in str([answer, rig.state.heartbeat()]), failure
    assert engine.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "S3cr3t" not in str(list(map(vars, caplog.records)))


async def test_a_key_that_is_a_word_does_not_censor_replies(rig):
    destination = {"encrypted_api_key": rig.secret.encrypt("EMPTY")}
    await rig.start(destination=destination, reply="The error was that it is EMPTY")
    assert b"EMPTY" in (await rig.chat()).body
    assert b"EMPTY" in (await rig.chat(stream=True)).body


async def test_a_redirect_is_not_followed(rig):
    engine, elsewhere = await rig.start(), await rig.add_engine()
    engine.refusal, engine.headers = (307, {}), {"Location": f"{elsewhere.url}/v1/chat/completions"}
    answer = await rig.chat()
    assert (answer.status, "not followed" in answer.message) == (502, True)
    assert elsewhere.requests == []


@pytest.mark.parametrize("owned_by", ["vllm", "ace"])
async def test_what_one_tenant_sent_changes_nothing_that_another_can_see(rig, owned_by):
    await rig.start(engines=4, owned_by=owned_by)
    await rig.publish(keys=(dev_key(), dev_key("other", id=2, tenant="other")))
    prompt = (system(prose("secret", 4000)), user("Hello"))
    theirs = rig.engine_at((await rig.chat(*prompt)).endpoint).requests[-1].body
    copied = {name: value for name, value in theirs.items() if name != "messages"}
    await rig.publish(draining=tuple(each.url for each in rig.engines if not each.requests))

    answer = await rig.chat(*prompt, key="other", **copied)
    ours = rig.engine_at(answer.endpoint).requests[-1].body
    assert answer.cached == 0
    assert ours["cache_prefix_id"] != theirs["cache_prefix_id"]
    if owned_by == "ace":
        marks = [{mark for mark, *_ in each[DIRECTIVE_FIELD]["marks"]} for each in (ours, theirs)]
        assert marks[0].isdisjoint(marks[1])


async def test_routing_and_miss_analysis_know_nothing_of_another_tenants_prompt(rig):
    await rig.start(engines=2)
    await rig.publish(keys=(dev_key(), dev_key("other", id=2, tenant="other")))
    prompt, log = (system(prose("secret", 4000)), user("Hello")), []
    for key in ("key", "other", "key"):
        log.append(await rig.served(await rig.chat(*prompt, key=key, cache_salt="alike")))
    theirs, ours, _ = log

    assert [any(each.held_tokens for each in s.considered) for s in log] == [False, False, True]
    assert set(array("q", ours.chain.hashes)).isdisjoint(array("q", theirs.chain.hashes))
    assert {line.hash for line in ours.lines}.isdisjoint(line.hash for line in theirs.lines)
    assert len(ours.lines) == len(theirs.lines) > 0


@pytest.mark.parametrize("path", ["embeddings", "rerank"])
async def test_vllm_is_sent_the_salt_where_it_generates_nothing(rig, path):
    engine = await rig.start(owned_by="vllm")
    off = dev_key("off", 3, skills=Skills(False, False))
    await rig.publish(keys=(dev_key(), dev_key("other", 2, "other"), off))
    body = {"model": "chat", "input": "a", "query": "a", "documents": ["b"]}
    for key in ("key", "key", "other", "off", "off"):
        assert (await rig.post(body, path, key=key)).status == 200
    salts = [each.body["cache_salt"] for each in engine.requests]
    assert (salts[0] == salts[1], len(set(salts))) == (True, 4)


async def test_an_engines_words_about_a_prompt_reach_no_page(rig):
    engine = await rig.start(refusal=(500, {"error": {"message": "choked on a private question"}}))
    for _ in range(CONSECUTIVE_FAILURES):
        await rig.chat()
    detail = await eventually(lambda: rig.status_of(engine).detail)
    assert detail == "it answered 500 to a test request"


async def test_a_client_cannot_talk_the_gateway_out_of_salting(rig):
    def strict(body):
        if "cache_salt" in body.get("stream_options", ()):
            return 400, {"error": {"message": "stream_options.cache_salt: extra inputs"}}
        return None

    engine = await rig.start(owned_by="somebody", respond=strict)
    await rig.chat(stream=True, stream_options={"cache_salt": 1})
    await rig.chat(stream=True)
    assert all("cache_salt" in each.body for each in engine.requests)
    assert "stream_options" in engine.requests[-1].body
