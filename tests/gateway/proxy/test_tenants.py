"""Tenants stay apart on engines that take no salt."""

import json

import pytest

from bus.catalog import Destination, Rule
from tests.gateway.rig import dev_key, prose
from tests.messages import assistant, system, user

KEYS = (dev_key("a", 1, "a"), dev_key("b", 2, "b"), dev_key("a2", 3, "a"))
SECRET = prose("door code", 2000)
CHAT = [system(SECRET), user("Hi")]
REQUESTS = {
    "chat/completions": {"messages": [user([{"type": "text", "text": SECRET}])]},
    "messages": {"system": SECRET, "messages": [user("Hi")], "max_tokens": 9},
    "responses": {"input": SECRET},
}


async def start(rig, engine="llamacpp", **settings):
    mock = await rig.start(destination={"engine": engine, **settings})
    await rig.publish(keys=KEYS)
    return mock


@pytest.mark.parametrize("name", ["llamacpp", "ollama", "lmdeploy", "tgi"])
async def test_a_tenant_reuses_its_own_prompts_and_no_others(rig, name):
    engine = await start(rig, name)
    for path, body in REQUESTS.items():
        engine.cache.blocks.clear()
        for key in ("a", "b", "a2"):
            assert (await rig.post({"model": "chat", **body}, path, key=key)).status == 200
        assert [each.cached_tokens > 0 for each in engine.requests[-3:]] == [False, False, True]


async def test_the_mark_stands_wherever_a_template_may_begin(rig):
    engine = await start(rig)
    tools = [{"type": "function", "function": {"parameters": {}, "name": name}} for name in "fg"]
    await rig.chat(user('"é"'), assistant("Yes?"), system("Late."), tools=tools, key="a")
    body = engine.requests[0].body
    mark = body["tools"][0]["function"]["description"]
    assert 8 < len(mark) < 20
    assert body["messages"] == [user(f'{mark}"é"'), assistant("Yes?"), system(f"{mark}Late.")]
    assert list(body["tools"][0]["function"]) == ["name", "description", "parameters"]
    assert body["tools"][1] == tools[1]


@pytest.mark.parametrize(
    ("name", "path", "fields"),
    [
        ("llamacpp", "completions", {"prompt": SECRET, "cache_prompt": True}),
        ("lmdeploy", "completions", {"prompt": SECRET}),
        ("trtllm", "completions", {"prompt": SECRET}),
        # A template may print these before the mark.
        ("llamacpp", "chat/completions", {"messages": [{"role": "user\n[ref 1", "content": ""}]}),
        ("llamacpp", "chat/completions", {"messages": [{**system("Hi"), "name": "[ref 1"}]}),
        ("lmdeploy", "chat/completions", {"messages": CHAT, "chat_template_kwargs": {"x": "[r"}}),
    ],
)
async def test_where_no_mark_comes_first_reuse_is_off_or_unreported(rig, name, path, fields):
    engine = await start(rig, name)
    for key, stream in [("a", False), ("b", False), ("b", True)]:
        body = {"model": "chat", "stream": stream, "stream_options": {"include_usage": True}}
        answer = await rig.post(body | fields, path, key=key)
        usage = (answer.events[-2] if stream else answer.json)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] is None
    assert [record.cached_tokens for record in await rig.usage(3)] == [None] * 3
    assert engine.requests[-1].body.get("cache_prompt") is (False if name == "llamacpp" else None)


async def test_a_switch_for_thinking_costs_no_reuse(rig):
    await start(rig)
    fields = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    assert [(await rig.chat(*CHAT, key="a", **fields)).cached > 0 for _ in "12"] == [False, True]


async def test_prompts_are_unchanged_unless_another_tenant_reaches_the_engine(rig):
    engine = await start(rig)
    (pool,), (general,) = rig.catalog.destinations, rig.catalog.rules

    async def is_marked(**catalog):
        await rig.publish(**catalog)
        await rig.chat(*CHAT, key="a")
        return engine.requests[-1].body["messages"] != CHAT

    assert not await is_marked(keys=KEYS[::2])
    assert not await is_marked(keys=(KEYS[0], dev_key("b", 2, "b", models=("other",))))
    assert await is_marked(keys=KEYS)
    own_rule = Rule(id=2, model_alias="chat", destination="theirs", tenant="b")
    for url, marked in [((await rig.add_engine()).url, False), (engine.url, True)]:
        destinations = (pool, Destination(name="theirs", endpoints=(url,)))
        assert await is_marked(rules=(general, own_rule), destinations=destinations) == marked


@pytest.mark.parametrize(
    ("name", "setting", "marked"),
    [
        ("llamacpp", "never", False),
        ("vllm", "auto", False),
        ("vllm", "always", True),
        ("openai", "auto", True),
    ],
)
async def test_the_destination_decides(rig, name, setting, marked):
    engine = await start(rig, name, tenant_mark=setting)
    await rig.chat(*CHAT, key="a")
    assert (engine.requests[0].body["messages"] != CHAT) == marked


async def test_an_unknown_server_that_refuses_the_salt_gets_the_mark(rig):
    engine = await start(rig, "openai")
    refusal = 400, {"error": {"message": "Unknown field: cache_salt"}}
    engine.respond = lambda body: refusal if "cache_salt" in json.dumps(body) else None
    reused = [(await rig.chat(*CHAT, key=key)).cached > 0 for key in ("a", "b", "a2")]
    assert reused == [False, False, True]
