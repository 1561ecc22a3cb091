"""An ACE engine is told whose request it serves, and no other engine is."""

from bus.cache import Flow
from bus.engine import DIRECTIVE_FIELD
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
