"""What the gateway sends, held against each engine's request schema."""

import json
from functools import reduce

import pytest

from bus.catalog import Skills
from gateway.dialects import DIALECTS, detect
from gateway.upstream.server_info import read_listing
from gateway.upstream.sse import EventReader
from tests.gateway.dialects.schemas import SCHEMAS
from tests.gateway.rig import dev_key
from tests.messages import assistant, user

HINTS = {"cache_prefix_id", "enable_radix_attention"}
# An engine that ignores any other field would not do what the client asked.
MAY_BE_IGNORED = HINTS | {
    *("top_k", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt", "stream_options"),
}
OBJECT = {"type": "object", "properties": {}}
REQUESTS = [
    ("chat/completions", {"messages": [user("Hi")], "cache_salt": "mine"}),
    ("completions", {"prompt": "Hi"}),
    (
        "messages",
        {
            "messages": [user("Hi"), assistant("Well,")],
            "max_tokens": 9,
            "top_k": 5,
            "stop_sequences": ["END"],
            "tools": [{"name": "f", "input_schema": OBJECT, "strict": True}],
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "max"},
            "context_management": {"edits": []},
            "metadata": {"user_id": "someone"},
        },
    ),
    (
        "responses",
        {
            "input": "Hi",
            "max_output_tokens": 9,
            "tools": [{"type": "function", "name": "f", "strict": True}],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "reasoning": {"effort": "minimal", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "a thread",
            "store": False,
        },
    ),
]


@pytest.mark.parametrize("name", SCHEMAS)
async def test_every_request_fits_the_schema(rig, name):
    schema = SCHEMAS[name]
    engine = await rig.start(destination={"engine": name})
    off = Skills(prefix_kv_cache=False, radix_cache_attention=False)
    await rig.publish(keys=(dev_key(), dev_key("off", 2, skills=off)))
    for path, body in REQUESTS:
        for key, stream in [("key", False), ("key", True), ("off", True)]:
            answer = await rig.post({"model": "chat", "stream": stream, **body}, path, key=key)
            assert answer.status == 200
            sent = engine.requests[-1].body
            known = schema.completions if path == "completions" else schema.chat
            assert sent.keys() - known <= (set() if schema.refuses_unknown else MAY_BE_IGNORED)
            assert ("cache_salt" in sent) == ("cache_salt" in known)
            assert ("stream_options" in sent) == stream
            assert all(tool["function"].keys() == schema.function for tool in sent.get("tools", ()))
            if schema.efforts and "reasoning_effort" in sent:
                assert sent["reasoning_effort"] in schema.efforts


async def test_ollama_gets_a_chat_request_in_the_fields_that_it_reads(rig):
    def without_thinking(body):
        if body.get("reasoning_effort", "none") != "none":
            return 400, {"error": {"message": '"chat" does not support thinking'}}
        return None

    engine = await rig.start(owned_by="library", respond=without_thinking)

    async def sent(path="chat/completions", **fields):
        body = {"model": "chat", "messages": [user("Hi")], "max_tokens": 9}
        answer = await rig.post(body | fields, path)
        assert answer.status == 200
        return engine.requests[-1].body

    assert (await sent(max_completion_tokens=7))["max_tokens"] == 7
    assert "reasoning_effort" not in await sent(reasoning_effort="high")
    assert "reasoning_effort" not in await sent("messages", output_config={"effort": "high"})
    assert (await sent("messages", thinking={"type": "disabled"}))["reasoning_effort"] == "none"
    no_effort = await sent("responses", input="Hi", reasoning={"effort": "none"})
    assert no_effort["reasoning_effort"] == "none"
    thought = {**assistant('"reasoning_content":'), "reasoning_content": "Hm."}
    history = (await sent(messages=[user("Hi"), thought, user("So?")]))["messages"]
    assert history[1] == {**assistant('"reasoning_content":'), "reasoning": "Hm."}
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    assert "tools" not in await sent(tools=tools, tool_choice="none")
    assert (await sent(tools=tools, tool_choice=tools[1]))["tools"] == tools[1:]


async def test_ollama_is_detected_from_a_model_outside_its_library(rig):
    engine = await rig.start(model="hf.co/someone/model:Q4_K_M", owned_by="someone")
    assert rig.status_of(engine).engine == "ollama"


async def test_tgi_is_shown_both_the_text_and_the_calls_of_a_message(rig):
    engine = await rig.start(destination={"engine": "tgi"})
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    await rig.chat(user("Hi"), {**assistant("Let me look."), "tool_calls": calls}, user("So?"))
    text, shown = engine.requests[0].body["messages"][1]["content"].split("\n")
    assert (text, json.loads(shown)) == ("Let me look.", calls)


@pytest.mark.parametrize("name", ["vllm", "sglang", "lmdeploy", "trtllm"])
async def test_an_engine_gets_a_session_id_only_as_text_that_names_the_tenant(rig, name):
    engine = await rig.start(destination={"engine": name})
    await rig.publish(keys=(dev_key(), dev_key("other", 2, "other")))
    for key, session in [("key", 7), ("key", "7"), ("other", "7")]:
        await rig.chat(key=key, session_id=session)
    first, again, other = (each.body.get("session_id") for each in engine.requests)
    if name in ("vllm", "sglang"):
        assert isinstance(first, str)
        assert first == again != other
    else:
        assert first is again is other is None


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_dialect_claims_no_more_than_its_engine_has(name):
    schema, dialect = SCHEMAS[name], DIALECTS[name]
    listing = {"data": [{"id": "org/model", "owned_by": schema.owned_by}]}
    assert detect(read_listing(json.dumps(listing).encode()).owners) is dialect
    assert bool(dialect.reports_reuse_in) == schema.reports_cached
    assert (dialect.tenant_caveat("auto") is None) == (
        "cache_salt" in schema.chat & schema.completions
    )


@pytest.mark.parametrize("path", sorted({d.reports_reuse_in for d in DIALECTS.values()} - {""}))
def test_reuse_is_read_where_a_dialect_says_that_it_is_reported(path):
    reply = {"choices": [], "usage": {"prompt_tokens": 9}}
    *holders, name = path.split(".")
    reduce(lambda outer, inner: outer.setdefault(inner, {}), holders, reply)[name] = 7
    shown = EventReader(shows_usage=True).feed(b"data: %b\n\n" % json.dumps(reply).encode())
    assert json.loads(shown[5:])["usage"]["prompt_tokens_details"]["cached_tokens"] == 7


async def test_a_translated_request_goes_again_without_extras_that_an_engine_refuses(rig):
    def strict(body):
        refusal = {"object": "error", "message": "novelty: Extra inputs are not permitted"}
        return (400, refusal) if "novelty" in body else None

    await rig.start(owned_by="tensorrt_llm", respond=strict)
    body = {"model": "chat", "messages": [user("Hi")], "max_tokens": 9, "novelty": 1}
    assert (await rig.post(body, "messages")).status == 200
    assert (await rig.post(body)).status == 400  # a chat client chose its fields for the engine
