"""Whose request it is: an ACE engine is told and no other engine, and usage records it."""

from bus.cache import Flow
from bus.end_users import hashed_end_user
from bus.engine import DIRECTIVE_FIELD
from bus.secret import Secret
from tests.gateway.rig import dev_key
from tests.messages import user

CHAT = {"model": "chat", "messages": [user("Hello")], "max_tokens": 9}


async def test_the_directive_names_priority_tenant_key_and_end_user(rig):
    engine = await rig.start(owned_by="ace")
    await rig.publish(keys=(dev_key(id=7, tenant="acme", priority="batch"),))

    async def flow(body, path="chat/completions", **options):
        assert (await rig.post(body, path, **options)).status == 200
        return Flow(*engine.requests[-1].body[DIRECTIVE_FIELD]["flow"])

    nobody = Flow("batch", "acme", 7, 0)
    assert await flow(CHAT | {DIRECTIVE_FIELD: {"flow": Flow("interactive")}}) == nobody
    assert await flow(CHAT | {"user": {"not": "a name"}}) == nobody
    ada = await flow(CHAT | {"user": "ada"})
    assert ada not in (nobody, await flow(CHAT | {"user": "bob"}))
    assert await flow({"model": "chat", "input": "Hi", "user": "ada"}, "responses") == ada
    assert await flow(CHAT | {"safety_identifier": "ada"}) == ada
    assert await flow(CHAT, headers={"X-OpenWebUI-User-Id": "ada"}) == ada


async def test_an_outside_engine_gets_no_directive(rig):
    engine = await rig.start(owned_by="vllm")
    await rig.post(CHAT | {"user": "ada"})
    assert DIRECTIVE_FIELD not in engine.requests[-1].body


async def test_the_record_names_the_end_user_and_the_clients_own_id(rig, caplog):
    caplog.set_level("INFO", "gateway")
    await rig.start()
    webui = {"X-OpenWebUI-User-Id": "3f2a", "X-OpenWebUI-User-Email": "ada+1%40@example.com"}
    cases = [
        ({}, {}, None),
        ({"user": " ada\n", "safety_identifier": "other"}, webui, "ada"),
        ({"user": "", "safety_identifier": 7}, {}, "7"),
        ({"user": {"name": "as Open WebUI's pipelines send it"}}, webui, "ada+1%40@example.com"),
        ({}, {"X-OpenWebUI-User-Name": "Zo%C3%AB%00 B"}, "Zoë  B"),
        ({"user": "ada" * 1000}, {}, ("ada" * 1000)[:256]),
        ({"model": None}, webui, "ada+1%40@example.com"),
    ]
    for body, headers, _ in cases:
        await rig.post(CHAT | body, headers=headers)
    for headers in {"X-Request-Id": "a/1"}, {"X-Request-Id": "b", "X-Client-Request-Id": "c"}:
        assert (await rig.post(CHAT, headers=headers)).headers["x-request-id"].startswith("req_")
    await rig.post(CHAT, headers={"X-Request-Id": "x" * 257})
    records = await rig.usage(len(cases) + 3)
    assert [record.end_user for record in records[:-3]] == [name for _, _, name in cases]
    assert [record.client_request_id for record in records[-3:]] == ["a/1", "c", None]
    assert not [line for line in caplog.records if hasattr(line, "end_user")]


async def test_with_hashing_no_name_leaves_the_gateway(rig):
    await rig.start()
    await rig.publish(hash_end_users=True)
    await rig.post(CHAT | {"user": "ada"})
    [record] = await rig.usage(1)
    assert record.end_user == hashed_end_user(rig.secret, "ada")
    assert record.end_user != hashed_end_user(Secret("the secret of another fleet"), "ada")
