"""Each request that cannot be served is told why."""

import asyncio
import gzip
import json
import time

import pytest

from bus.catalog import Rule
from bus.topics import GATEWAYS
from gateway.limits.uploads import MAX_BODY_BYTES
from gateway.prompt.json_limits import MAX_DEPTH, MAX_TEXT_BYTES
from gateway.prompt.messages import MAX_MESSAGES
from tests.gateway.rig import dev_key
from tests.messages import user
from tests.parts import eventually, listens

HELLO = {"model": "chat", "messages": [user("Hello")]}


def nested(depth):
    return json.dumps(HELLO)[:-1].encode() + b',"x":' + b"[" * depth + b"]" * depth + b"}"


async def test_only_a_living_key_is_served(rig):
    engine = await rig.start()
    await rig.publish(keys=(dev_key(), dev_key("old", 2, expires_at=time.time() - 1)))
    for key, cause in [(None, "No API key"), ("wrong", "revoked"), ("old", "expired")]:
        answer = await rig.chat(key=key)
        assert (answer.status, cause in answer.message) == (401, True)
        assert answer.headers["x-request-id"]
    assert not engine.requests
    assert (await rig.post(HELLO, key=None, headers={"x-api-key": "key"})).status == 200

    await rig.publish(keys=())
    assert (await rig.chat()).status == 401


async def test_an_unknown_model_lists_only_the_keys_own(rig):
    await rig.start()
    rules = [Rule(id=n, model_alias=name, destination="pool") for n, name in enumerate("ABC")]
    await rig.publish(rules=tuple(rules), keys=(dev_key(models=("A", "B")),))
    for model in ("nope", "C"):
        answer = await rig.chat(model=model)
        assert answer.status == 404
        assert answer.message.endswith("Its models: A, B.")


async def test_a_malformed_body_is_refused_with_its_cause(rig):
    engine = await rig.start()
    causes = {
        b"": "empty",
        b"{not json": "not valid JSON",
        b"[1]": "must be a JSON object",
        b'{"model": "chat"}': "`messages` is required",
        b'{"model": "chat", "messages": []}': "`messages` is required",
        b'{"model": "chat", "messages": "hi"}': "`messages` is not valid",
        b'{"model": "chat", "messages": [{"content": "hi"}]}': "`role`",
        b'{"model": "chat", "messages": [{"role": "user", "content": 5}]}': "messages[0].content",
        b'{"model": "chat", "messages": [{"role": "user", "content": "\xff"}]}': "UTF-8",
        b'{"messages": [{"role": "user", "content": "hi"}]}': "`model` is required",
        json.dumps({**HELLO, "model": "m" * 300}).encode(): "at most 256",
        json.dumps({**HELLO, "stream": "yes"}).encode(): "`stream`",
        json.dumps({**HELLO, "messages": [user("")] * (MAX_MESSAGES + 1)}).encode(): "20,000",
        json.dumps(dict.fromkeys(range(1001))).encode(): "1,000 fields",
        nested(10_000): "nests deeper",
        nested(MAX_DEPTH): "nests deeper",
        nested(MAX_DEPTH).replace(b'}],"x"', b',"x"') + b"]}": "nests deeper",
        b"[" * 10_000 + b"]" * 10_000: "nests deeper",
    }
    for body, cause in causes.items():
        answer = await rig.post(body)
        assert (answer.status, cause in answer.message) == (400, True), answer.message
    assert not engine.requests
    assert (await rig.post(nested(MAX_DEPTH - 1))).status == 200


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_body_is_limited_before_and_after_decompression(rig):
    await rig.start()
    huge = b" " * (MAX_BODY_BYTES + 1)

    async def chunks():
        yield huge

    gzipped = {"Content-Encoding": "gzip"}
    assert (await rig.post(huge)).status == 413
    assert (await rig.post(chunks())).status == 413
    assert (await rig.post(gzip.compress(huge, 1), headers=gzipped)).status == 413
    assert (await rig.post(b"plain", headers=gzipped)).status == 400
    assert (await rig.post(gzip.compress(b"{}")[:-6], headers=gzipped)).status == 400
    assert (await rig.post(b"{}", headers={"Content-Encoding": "br"})).status == 415


async def test_a_text_that_looks_like_a_file_has_the_limit_of_text(rig):
    await rig.start()
    texts = ["data:" + "a " * (MAX_TEXT_BYTES // 2), "😀"]
    parts = user([{"type": "text", "text": text} for text in texts])
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": texts}}
    for path, body in [
        ("chat/completions", {"messages": [parts]}),
        ("messages", {"messages": [parts], "max_tokens": 9}),
        ("messages", {"messages": [{"role": "assistant", "content": [call]}], "max_tokens": 9}),
        ("responses", {"input": [{"type": "new", "a": texts}]}),
    ]:
        assert (await rig.post({"model": "chat", **body}, path)).status == 413


async def test_steering_fields_are_refused_by_name_unless_allowed(rig):
    engine = await rig.start(destination={"allowed_fields": ("id_slot",)})
    more = ("priority", "lora_path", "lora", "input_ids", "kv_hints", "conversation_params")
    for name in ("kv_transfer_params", "bootstrap_host", "extra_key", "chat_template", *more):
        answer = await rig.chat(**{name: "x"})
        assert (answer.status, answer.json["error"]["param"]) == (400, name)
    assert (await rig.chat(chat_template_kwargs={"chat_template": "x"})).status == 400
    assert (
        await rig.post({"model": "chat", "input": "Hi", "priority": -1}, "responses")
    ).status == 400
    assert (await rig.chat(id_slot=3, priority=0, lora_path=None)).status == 200
    assert [request.body["id_slot"] for request in engine.requests] == [3]


async def test_with_no_endpoint_up_the_answer_is_503(rig):
    engine = await rig.start()
    await engine.stop()
    answer = await rig.chat()
    assert (answer.status, answer.headers["retry-after"]) == (503, "1")
    assert "connection refused" in answer.message

    await engine.start()
    assert (await rig.chat()).status == 200
    await rig.publish(destinations=())
    assert (await rig.chat()).status == 503


async def test_a_gateway_takes_no_connection_while_it_awaits_its_first_catalog(rig, monkeypatch):
    monkeypatch.setattr("gateway.app.FIRST_CATALOG_SECONDS", 600)
    starting = asyncio.create_task(rig.add_gateway(wait=False))
    await eventually(lambda: rig.link.present(GATEWAYS))
    assert not listens(rig.servers[0].config.port)
    await rig.publish()
    await starting
    assert (await rig.get("/readyz")).status == 200


async def test_a_gateway_is_ready_once_it_has_any_catalog(rig, monkeypatch):
    monkeypatch.setattr("gateway.app.FIRST_CATALOG_SECONDS", 0.1)
    await rig.add_gateway(wait=False)
    assert (await rig.get("/healthz")).status == 200
    assert (await rig.get("/readyz")).status == 503
    assert (await rig.chat()).status == 503
    await rig.publish(keys=(), rules=())
    await eventually(lambda: rig.state.routing_table)
    assert (await rig.get("/readyz")).status == 200
