"""What each row of skills, and each tenant, makes the gateway tell each kind of engine."""

from hashlib import sha256

import msgspec
import pytest

from bus.catalog import Skills
from bus.engine import DIRECTIVE_FIELD, CacheDirective
from gateway.dialects import DIALECTS, Cloud
from tests.gateway.rig import dev_key, prose
from tests.messages import assistant, system, user

CONVERSATION = [system(prose("policy", 1200)), user("Größe?"), assistant("Ja."), user("Und?")]
ROWS = {
    "off": (False, False),
    "static": (True, False),
    "radix": (False, True),
    "both": (True, True),
}
KEYS = tuple(dev_key(name, n, skills=Skills(*row)) for n, (name, row) in enumerate(ROWS.items()))


def turn_hash(tenant, messages):
    digest = sha256(tenant.encode()).hexdigest()
    for message in messages:
        digest = sha256((digest + message["role"] + message["content"]).encode()).hexdigest()[:16]
    return digest


async def bodies_by_row(rig, **options):
    engine = await rig.start(**options)
    await rig.publish(keys=KEYS)
    for name in ROWS:
        assert (await rig.chat(*CONVERSATION, key=name)).status == 200
    return dict(zip(ROWS, [request.body for request in engine.requests], strict=True))


async def test_each_row_sends_the_hash_of_the_last_message_it_covers(rig):
    bodies = await bodies_by_row(rig)
    whole = turn_hash("default", CONVERSATION)
    assert {name: body.get("cache_prefix_id") for name, body in bodies.items()} == {
        "off": None,
        "static": turn_hash("default", CONVERSATION[:1]),
        "radix": whole,
        "both": whole,
    }
    assert [body["enable_radix_attention"] for body in bodies.values()] == [0, 0, 1, 1]


async def test_an_ace_engine_is_told_how_far_to_reuse_and_to_protect(rig):
    bodies = await bodies_by_row(rig, owned_by="ace")
    told = {n: msgspec.convert(body[DIRECTIVE_FIELD], CacheDirective) for n, body in bodies.items()}
    limits = {
        n: (len(each.marks), each.reuse_marks, each.protect_marks) for n, each in told.items()
    }
    assert limits == {
        "off": (0, 0, 0),
        "static": (3, 3, 0),
        "radix": (6, None, 0),
        "both": (6, None, 3),
    }
    places = [(mark.message, mark.offset) for mark in told["both"].marks]
    assert places == [(0, 512), (0, 1024), (0, None), (1, None), (2, None), (3, None)]
    assert told["both"].namespace == rig.secret.tenant_salt("default")


async def test_with_nothing_covered_nothing_is_reused(rig):
    await rig.start()
    await rig.publish(keys=KEYS)
    for key, messages in [("off", CONVERSATION), ("static", [user(prose("long", 2000))])]:
        assert [(await rig.chat(*messages, key=key)).cached for _ in range(2)] == [0, 0]


async def test_llamacpp_turns_reuse_off_its_own_way(rig):
    bodies = await bodies_by_row(rig, owned_by="llamacpp")
    assert [body.get("cache_prompt") for body in bodies.values()] == [False, None, None, None]
    assert not any("cache_salt" in body for body in bodies.values())


async def test_tensorrt_is_sent_no_field_that_it_would_refuse(rig):
    bodies = await bodies_by_row(rig, owned_by="tensorrt_llm")
    assert set(bodies["both"]) == {"model", "messages", "cache_salt"}
    await rig.post({"model": "chat", "prompt": "Once"}, "completions", key="both")
    assert set(rig.engines[0].requests[-1].body) == {"model", "prompt"}


async def test_keys_of_a_tenant_share_a_cache_and_tenants_never_do(rig):
    await rig.start()
    await rig.publish(keys=(dev_key("a1", 1, "a"), dev_key("a2", 2, "a"), dev_key("b", 3, "b")))
    reused = [(await rig.chat(*CONVERSATION, key=key)).cached > 0 for key in ("a1", "a2", "b")]
    assert reused == [False, True, False]


async def test_a_client_cannot_set_what_the_gateway_does(rig):
    engine = await rig.start()
    await rig.publish(keys=(dev_key("a", 1, "a"), dev_key("b", 2, "b"), *KEYS[:1]))
    await rig.chat(*CONVERSATION, key="a")
    salt = engine.requests[0].body["cache_salt"]
    assert (await rig.chat(*CONVERSATION, key="b", cache_salt=salt)).cached == 0
    assert (await rig.chat(*CONVERSATION, key="a", cache_salt="mine")).cached == 0
    assert (await rig.chat(*CONVERSATION, key="a", cache_salt="mine")).cached > 0

    forged = {"cache_prefix_id": "x", "enable_radix_attention": True, DIRECTIVE_FIELD: {}}
    await rig.chat(key="off", **forged)
    body = engine.requests[-1].body
    assert (body.keys() & forged.keys(), body["enable_radix_attention"]) == (
        {"enable_radix_attention"},
        False,
    )


@pytest.mark.parametrize("name", DIALECTS)
def test_what_an_engine_cannot_honour_is_said(name):
    dialect = DIALECTS[name]
    assert (dialect.tenant_caveat("auto") is None) == (name in ("ace", "vllm", "sglang"))
    assert (dialect.skills_caveat(Skills(False, True)) is None) != isinstance(dialect, Cloud)
    assert (dialect.skills_caveat(Skills(True, False)) is None) == (name == "ace")
