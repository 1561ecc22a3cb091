"""The OpenAI API over HTTP, with the official client where it can send the request."""

import asyncio
import json

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.messages import system, user
from tests.workers.engine.parts import CHAT, TOKEN, cached, chat, directive, prompt_tokens, text_of

HELLO = [user("Hello")]


@pytest.fixture
def client(engine):
    with openai.OpenAI(base_url=f"{engine.status.url}/v1", api_key=TOKEN, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer é"}])
async def test_only_health_is_open_to_callers_without_the_token(engine, headers):
    async with aiohttp.ClientSession(engine.status.url, headers=headers) as session:
        assert (await session.get("/health")).status == 200
        assert (await session.get("/v1/models")).status == 401
        assert (await session.post(CHAT, json=chat(HELLO))).status == 401


async def test_metrics_count_every_chunk_of_a_prefill(engine):
    async def steps():
        async with engine.session() as session, session.get("/metrics") as response:
            (family,) = text_string_to_metric_families(await response.text())
        (sample,) = family.samples
        assert (family.type, sample.name) == ("counter", "ace_engine_steps_total")
        return sample.value

    before = await steps()
    await engine.post({"prompt": [7] * 1000, "max_tokens": 1}, "/v1/completions")
    assert await steps() - before == 4  # in chunks of 256 tokens


def test_models(client):
    (model,) = client.models.list()
    assert (model.owned_by, model.max_model_len) == ("ace", 4096)


def test_a_stream_says_what_a_whole_reply_does(client):
    request = {"model": "any/name", "messages": HELLO, "max_completion_tokens": 9, "seed": -7}
    whole = client.chat.completions.create(**request)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request, **options)

    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
    assert deltas[0].role == "assistant"
    assert deltas[0].content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (last.choices, last.usage, last.model) == ([], whole.usage, "any/name")
    assert whole.usage.completion_tokens == 9
    assert client.chat.completions.create(**request | {"seed": 8}).choices != whole.choices


def test_completions_take_text_or_token_ids(client, vocabulary):
    ids = vocabulary.tokenizer.encode("Once upon").ids
    whole = client.completions.create(model="m", prompt="Once upon", temperature=0)
    stream = client.completions.create(model="m", prompt=[ids], temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == whole.choices[0].text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 16)


async def test_a_stop_string_ends_the_reply(engine):
    text = text_of(await engine.ask(HELLO, max_tokens=12))
    reply = await engine.ask(HELLO, max_tokens=12, stop=["", text[8:20]])
    assert (text_of(reply), reply["choices"][0]["finish_reason"]) == (text[:8], "stop")
    assert reply["choices"][0]["stop_reason"] == text[8:20]


async def test_max_tokens_is_clamped_to_what_fits(engine):
    body = {"prompt": [5] * 4090, "max_tokens": 10**9, "ignore_eos": True}
    _, reply = await engine.post(body, "/v1/completions")
    assert reply["usage"]["total_tokens"] == 4096


async def test_the_same_messages_in_another_form_are_the_same_prompt(engine):
    cache = directive("forms")
    plain = await engine.ask([system("Be brief."), user("Hi \ufffd\n🦜 \\ud83d")], cache)
    parts = [{"type": "text", "text": text} for text in ("Hi \ud83d", "", "🦜 \\ud83d")]
    messages = [{"role": "developer", "content": "Be brief."}, user(parts)]
    body = chat(messages, cache, n=1, logprobs=False, presence_penalty=0.0, brand_new={"a": 1})
    _, other = await engine.post(b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert cached(other) == prompt_tokens(other) == prompt_tokens(plain)


async def test_a_tool_loop_is_served(engine):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        user(""),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
    ]
    marks = [[n, n - 1, None] for n in range(4)]
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert text_of(await engine.ask(messages, directive("loop", marks=marks), tools=tools))


async def test_reuse_marks_keep_only_the_static_prefix(engine, vocabulary):
    messages, marks = [system("Be brief."), user("Hello there")], [[1, 0, None], [2, 1, None]]
    static = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    depth = len(vocabulary.tokenizer.encode(static))
    for reuse_marks, expected in [(0, 0), (1, 0), (0, 0), (1, depth), (None, depth), (1, depth)]:
        cache = directive("static", marks=marks, reuse_marks=reuse_marks)
        assert cached(await engine.ask(messages, cache)) == expected
    assert cached(await engine.ask(messages)) == 0


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "JSON"),
        (b"[]", "JSON object"),
        (b'{"messages": [{"content": "\xff"}]}', "JSON"),
        (b'{"messages": ' + b"[" * 10_000 + b"]" * 10_000 + b"}", "JSON"),
        ({}, "messages"),
        (chat([]), "messages"),
        (chat([{"content": "Hi"}]), "role"),
        (chat([user(7)]), "content"),
        (chat([user([{"type": "image_url", "image_url": {}}])]), "image_url"),
        (chat(HELLO, n=10_000), "'n'"),
        (chat(HELLO, n=2, best_of=3), "best_of"),
        (chat(HELLO, top_logprobs=2), "logprobs"),
        (chat(HELLO, logprobs=True, top_logprobs=21), "top_logprobs"),
        (chat(HELLO, frequency_penalty=2.5), "frequency_penalty"),
        (chat(HELLO, logit_bias={"49152": 1}), "logit_bias"),
        (chat(HELLO, logit_bias={"word": 1}), "logit_bias"),
        (chat(HELLO, stop_token_ids=[49152]), "stop_token_ids"),
        (chat(HELLO, min_tokens=5), "min_tokens"),
        (chat(HELLO, echo=True), "echo"),
        (chat(HELLO, guided_regex="a"), "guided_regex"),
        (chat(HELLO, documents=[{"text": "a"}]), "documents"),
        (chat(HELLO, response_format={"type": "yaml"}), "response_format"),
        (chat(HELLO, response_format={"type": "json_schema"}), "json_schema.schema"),
        (chat(HELLO, response_format={"type": "json_object"}, ignore_eos=True), "ignore_eos"),
        (chat(HELLO, tools=[{"type": "web_search"}]), "web_search"),
        (chat(HELLO, tools=[{"function": {"name": 'a"b'}}]), "'name'"),
        (chat(HELLO, tools=[{"function": {"name": "f"}}] * 2), "same name"),
        (chat(HELLO, tool_choice={"type": "function", "function": {"name": "f"}}), "tool_choice"),
        (chat([{"role": "assistant", "tool_calls": [7]}]), "tool_calls"),
        (chat(HELLO, tool_choice="required"), "tool_choice"),
        (chat(HELLO, temperature=-1, stream=True), "temperature"),
        (chat(HELLO, max_tokens=0), "max_tokens"),
        (chat(HELLO, stop=["x"] * 100), "stop"),
        (chat(HELLO, directive("bad", marks=[[1, 5, None]])), "message 5"),
        (chat(HELLO, directive("bad", marks=[[2**63, 0, None]])), "hash"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_400_with_the_cause(engine, body, named):
    status, reply = await engine.post(body)
    assert status == 400
    assert named in reply["error"]["message"]


async def test_odd_requests_leave_their_neighbours_reply_as_it_was(engine):
    asked = {"max_tokens": 30, "temperature": 1, "seed": 4, "ignore_eos": True}
    alone = text_of(await engine.ask(HELLO, **asked))
    served = [
        {"temperature": 1e-5, "top_p": 0, "min_p": 1, "top_k": 10**15},
        {"temperature": 100, "min_p": 1e-300, "repetition_penalty": 0.01, "seed": -(2**63)},
        {"logit_bias": {2: 100}, "ignore_eos": True, "logprobs": True, "top_logprobs": 20},
        {"n": 16, "stop": ["e" * 1_000] * 64, "response_format": {"type": "json_object"}},
    ]
    refused = [{"n": 10_000}, {"response_format": {"type": "json_object", "schema": {"$ref": "#"}}}]
    beside, *others = await asyncio.gather(
        engine.ask(HELLO, **asked), *(engine.post(chat(HELLO, **odd)) for odd in served + refused)
    )
    assert [status for status, _ in others] == [200] * len(served) + [400] * len(refused)
    assert text_of(beside) == alone


@pytest.mark.parametrize("prompt", ["", [], [49152], [-1], ["one", "two"]])
async def test_a_bad_prompt_gets_400(engine, prompt):
    status, reply = await engine.post({"prompt": prompt}, "/v1/completions")
    assert (status, reply["error"]["param"]) == (400, "prompt")


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(("words", "estimated"), [(5_000, False), (6_000_000, True)])
async def test_too_long_a_prompt_gets_openais_error(engine, words, estimated):
    status, reply = await engine.post(chat([user("word " * words)], stream=True))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    start = "This model's maximum context length is 4096 tokens. However, your messages resulted in"
    counted = reply["error"]["message"].removeprefix(start).split()[0]
    assert int(counted) == pytest.approx(words, rel=0.02)
    assert ("estimated" in reply["error"]["message"]) == estimated
