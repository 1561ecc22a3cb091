"""A cloud as fallback or overflow, against strict stand-ins whose host names say nothing."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from msgspec import structs

from bus.catalog import Destination, Rule, Skills
from gateway.endpoints import health
from tests.gateway.rig import dev_key
from tests.messages import user
from tests.mock_cloud import KEY, PROVIDERS, MockCloud, stream_of
from tests.mock_engine import MockEngine
from tests.parts import eventually

LOCAL = Rule(id=1, model_alias="chat", destination="pool")
CLOUD = Rule(id=2, model_alias="chat", destination="cloud", upstream_model="big", priority=1)
TRACE = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
CALL = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
AGENT_TURN = {
    "model": "chat",
    "max_tokens": 100,
    "top_k": 5,
    "thinking": {"type": "enabled", "budget_tokens": 50},
    "tools": [{"name": "ls", "input_schema": {"type": "object"}}],
    "messages": [
        user("List the files"),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I should look.", "signature": "x"},
                {"type": "tool_use", "id": "c1", "name": "ls", "input": {}},
            ],
        },
        user([{"type": "tool_result", "tool_use_id": "c1", "content": "a.txt"}]),
    ],
}


@pytest.fixture
async def add_cloud(rig):
    """Routes "chat" to the rig's engines, if it has any, and then to a cloud."""

    async def add(name, local=LOCAL, url=None, api_key=KEY, **settings):
        cloud = await stack.enter_async_context(MockCloud(name))
        if not rig.gateways:
            await rig.start(engines=0)
        destination = Destination(
            name="cloud",
            endpoints=(url(cloud) if url else cloud.url,),
            encrypted_api_key=rig.secret.encrypt(api_key),
            **settings,
        )
        await rig.publish(
            destinations=(rig.catalog.destinations[0], destination),
            rules=(local, CLOUD),
            keys=(dev_key(), dev_key("other", 2, "rival", skills=Skills(False, False))),
        )
        return cloud

    async with contextlib.AsyncExitStack() as stack:
        yield add


def status_of_cloud(rig):
    return next(each for each in rig.state.heartbeat().endpoints if each.destination == "cloud")


@pytest.mark.parametrize("name", PROVIDERS)
async def test_every_client_api_is_served_with_no_field_or_header_of_ours(rig, add_cloud, name):
    cloud = await add_cloud(name, tenant_mark="never")
    assert status_of_cloud(rig).engine == name
    chat = {"model": "chat", "messages": [user("Hello")], "max_tokens": 9, "session_id": "s"}
    chat |= {"cache_salt": "mine", "cache_prompt": True, "chat_template_kwargs": {"a": 1}}
    responses = {"model": "chat", "input": "Hello", "reasoning": {"effort": "low"}}
    for path, body in (
        ("chat/completions", chat),
        ("messages", AGENT_TURN),
        ("responses", responses),
    ):
        for key, stream in ("key", False), ("other", True):
            answer = await rig.post(body | {"stream": stream}, path, key=key, headers=TRACE)
            assert (answer.status, b"From the cloud." in answer.body) == (200, True), answer.body
    sent = [call for call in cloud.posts if call.status != 404]
    assert [call.status for call in sent] == [200] * 6
    assert sent[0].body["messages"] == sent[1].body["messages"] == [user("Hello")]
    assert sent[0].body.get("max_completion_tokens", sent[0].body.get("max_tokens")) == 9
    assert len(cloud.posts) - len(sent) == (name == "cloud")  # its path is found once
    counts = {(each.prompt_tokens, each.completion_tokens) for each in await rig.usage(6)}
    assert counts == {(10, 32 if name == "gemini" else 2)}


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp", "openai", "unheard-of"])
async def test_tenants_stay_apart_behind_a_proxy_that_shows_only_v1(rig, add_cloud, owner):
    hidden = dict.fromkeys(("/health", "/ready"), (404, ""))
    async with MockEngine(owned_by=owner, model="big", pages=hidden) as engine:
        await add_cloud("cloud", url=lambda _: engine.url)
        await rig.publish(keys=(dev_key(), dev_key("other", 2, "rival")))
        chat = {"model": "chat", "messages": [user("The same long text. " * 50)]}
        for key in "key", "key", "other":
            assert (await rig.post(chat, "chat/completions", key=key)).status == 200
    sent = [each for each in engine.requests if "long text" in str(each.body)]
    assert [each.cached_tokens > 0 for each in sent] == [False, True, False]


async def test_a_named_cloud_gets_prompts_as_they_are(rig, add_cloud):
    cloud = await add_cloud("openai-cloud", engine="openai-cloud")
    await rig.post({"model": "chat", "messages": [user("Hello")]}, "chat/completions")
    assert cloud.posts[0].body["messages"] == [user("Hello")]


async def test_a_cloud_is_neither_polled_nor_sent_a_canary(rig, add_cloud, monkeypatch):
    monkeypatch.setattr(health, "SUSPECT_SECONDS", 0.1)
    monkeypatch.setattr(health, "PASSIVE_EJECTION_SECONDS", 1.0)
    cloud = await add_cloud("openai-cloud")
    cloud.answers = [cloud.error(500, "The server had an error.") for _ in range(3)]
    assert [(await rig.chat()).status for _ in range(3)] == [500] * 3
    assert status_of_cloud(rig).problem == "ejected"
    await eventually(lambda: status_of_cloud(rig).healthy)
    cloud.resume = asyncio.Event()
    slow = asyncio.create_task(rig.chat())
    await asyncio.sleep(1.5)
    cloud.resume.set()
    assert (await slow).status == 200
    assert [call.method for call in cloud.calls] == ["GET"] + ["POST"] * 4


async def test_a_burst_reaches_a_cloud_at_once(rig, add_cloud):
    cloud = await add_cloud("openrouter")
    await eventually(lambda: status_of_cloud(rig).load.max_in_flight)
    cloud.resume = asyncio.Event()
    burst = asyncio.gather(*(rig.chat(user(f"Question {number}")) for number in range(80)))
    await eventually(lambda: cloud.waiting == 80)
    cloud.resume.set()
    await burst
    assert {record.queue_ms for record in await rig.usage(80)} == {0}


async def test_a_rate_limited_cloud_leaves_its_overflow_in_the_queue(rig, add_cloud):
    engine = await rig.start(destination={"max_in_flight": 1}, fault="stall")
    cloud = await add_cloud("azure", structs.replace(LOCAL, overflow_after_seconds=0.0))
    running = asyncio.create_task(rig.chat(stream=True))
    await eventually(lambda: engine.requests)
    assert (await rig.chat(user("Spills"))).endpoint == cloud.url
    cloud.answers = [cloud.error(429, "Rate limit reached.", {"Retry-After": "30"})]
    waiting = [asyncio.create_task(rig.chat(user("Refused there")))]
    await eventually(lambda: len(cloud.posts) == 2 and rig.status_of(engine).queued == 1)
    waiting.append(asyncio.create_task(rig.chat(user("Not sent there"))))
    await eventually(lambda: rig.status_of(engine).queued == 2)
    engine.fault = None
    engine.resume.set()
    answers = await asyncio.gather(running, *waiting)
    assert {(answer.status, answer.endpoint) for answer in answers} == {(200, engine.url)}
    assert len(cloud.posts) == 2


async def test_geminis_errors_reach_the_client_as_objects(rig, add_cloud):
    cloud = await add_cloud("gemini")
    too_long = "The input token count (1200) exceeds the maximum number of tokens allowed (1000)."
    cloud.answers = [
        cloud.error(429, "Quota exceeded.", details=[{"retryDelay": "23s"}]),
        cloud.error(400, too_long),
    ]
    limited, overflow = await rig.chat(), await rig.chat()
    assert (limited.status, limited.headers["retry-after"]) == (429, "23")
    assert limited.message == "Quota exceeded."
    assert overflow.json["error"]["code"] == "context_length_exceeded"
    assert overflow.message.startswith("This model's maximum context length is 1000 tokens")


async def test_gemini_keeps_a_signature_that_the_client_kept(rig, add_cloud):
    cloud = await add_cloud("gemini")
    signed = CALL | {"extra_content": {"google": {"thought_signature": "abc"}}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "a.txt"}
    turns = [[{"role": "assistant", "tool_calls": [call]}, result] for call in (CALL, signed)]
    assert (await rig.chat(user("Hi"), *turns[0], *turns[1])).status == 200
    calls = [message["tool_calls"][0] for message in cloud.posts[0].body["messages"][1::2]]
    signatures = [call["extra_content"]["google"]["thought_signature"] for call in calls]
    assert signatures == ["skip_thought_signature_validator", "abc"]


@pytest.mark.parametrize("name", ["gemini", "openai-cloud"])
async def test_a_refused_key_shows_in_the_status(rig, add_cloud, name):
    await add_cloud(name, api_key="wrong", engine=name)
    answer = await rig.chat()
    assert (answer.status, answer.json["error"]["code"]) == (502, "engine_refused_key")
    assert status_of_cloud(rig).problem == "unauthorized"


async def test_a_preference_that_the_model_lacks_is_dropped_and_nothing_else(rig, add_cloud):
    cloud = await add_cloud("azure")
    cloud.answers = [
        cloud.error(400, "Unsupported value: 'temperature' does not support 0.2 with this model."),
        cloud.error(400, "Unrecognized request argument supplied: max_completion_tokens"),
    ]
    assert (await rig.chat(temperature=0.2, top_p=0.9, max_tokens=7)).status == 200
    assert cloud.posts[-1].body == {
        "model": "big",
        "messages": [user("Hello")],
        "top_p": 0.9,
        "max_tokens": 7,
    }
    cloud.answers = [
        cloud.error(400, "max_tokens is too large: 32000. This model supports at most")
    ]
    assert (await rig.chat(max_tokens=32000)).status == 200
    refused = await rig.chat(guided_regex="a+")
    assert (refused.status, "guided_regex" in refused.message) == (400, True)


async def test_anthropic_is_not_asked_for_a_format_that_it_would_ignore(rig, add_cloud):
    cloud = await add_cloud("anthropic")
    answer = await rig.chat(response_format={"type": "json_object"})
    assert (answer.status, answer.json["error"]["param"], cloud.posts) == (
        400,
        "response_format",
        [],
    )
    engine = await rig.add_engine()
    pool = Destination(name="pool", endpoints=(engine.url,))
    rules = (CLOUD, structs.replace(LOCAL, priority=2))
    await rig.publish(destinations=(pool, rig.catalog.destinations[1]), rules=rules)
    assert (await rig.chat(response_format={"type": "json_object"})).endpoint == engine.url
    assert (await rig.chat(response_format={"type": "text"})).status == 200
    assert len(cloud.posts) == 1


async def test_openrouters_errors_under_status_200_are_errors(rig, add_cloud):
    cloud = await add_cloud("openrouter")
    failure = {"id": "gen-1", "error": {"code": 502, "message": "Provider disconnected"}}
    last = failure | {"choices": [{"index": 0, "delta": {}, "finish_reason": "error"}]}
    first = {"choices": [{"index": 0, "delta": {"content": 'an "error": {'}}]}
    cloud.answers = [
        web.json_response(failure),
        stream_of(last, comment=True, done=False),
        stream_of(first, last, comment=True, done=False),
        cloud.error(403, "Your input was flagged."),
        cloud.error(402, "Insufficient credits."),
    ]
    answers = [await rig.chat(stream=stream) for stream in (False, True, True, False, False)]
    assert [answer.status for answer in answers] == [502, 502, 200, 403, 502]
    assert answers[2].events[-1]["error"]["message"] == "Provider disconnected"
    assert "Insufficient credits" in answers[4].message
    assert [record.status for record in await rig.usage(5)] == [502, 502, 502, 403, 502]


@pytest.mark.parametrize("allowed", [(), ("models",)])
async def test_a_client_buys_no_other_model_unless_allowed(rig, add_cloud, allowed):
    cloud = await add_cloud("openrouter", allowed_fields=allowed)
    await rig.chat(models=["a/costly"], provider={"sort": "price"}, top_k=3)
    assert cloud.posts[0].body.keys() == {"model", "messages", "provider", "top_k", *allowed}


async def test_secrets_in_the_query_and_headers_are_sent_and_never_shown(rig, add_cloud, caplog):
    caplog.set_level("INFO", "gateway")
    headers = rig.secret.encrypt_mapping({"x-team": "blue-team-7", "x-token": "Token hunter2222"})
    cloud = await add_cloud(
        "azure", url=lambda cloud: f"{cloud.url}&sig=s%2Fcret", encrypted_headers=headers
    )
    cloud.known_headers = ("x-team", "x-token")
    cloud.answers = [cloud.error(500, "No: s/cret, s%2Fcret, blue-team-7, hunter2222.")]
    answer = await rig.chat()
    assert cloud.posts[0].query == "api-version=2025-04-01-preview&sig=s%2Fcret"
    assert cloud.posts[0].headers["x-token"] == "Token hunter2222"
    assert (answer.message, answer.endpoint) == ("No: ***, ***, ***, ***.", f"{cloud.url}&sig=***")
    seen = [await rig.usage(1), rig.state.heartbeat(), list(rig.gateways[0].metric_families())]
    assert "cret" not in repr([*seen, *(vars(each) for each in caplog.records)]).replace(
        "secret", ""
    )


async def test_an_engine_behind_a_key_or_another_gateway_keeps_its_salt(rig):
    card = {"id": "llama", "owned_by": "openai", "created": 1677610602}  # as LiteLLM lists it
    key = {"encrypted_api_key": rig.secret.encrypt(KEY)}
    engine = await rig.start(
        destination=key, pages={"/v1/models": (200, json.dumps({"data": [card]}))}
    )
    await rig.chat()
    assert (rig.status_of(engine).engine, "cache_salt" in engine.requests[0].body) == (
        "openai",
        True,
    )
