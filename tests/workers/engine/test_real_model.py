"""With a real model, the cache and the batch change nothing but the time."""

import asyncio
import json

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.messages import assistant, system, user
from tests.workers.engine.parts import (
    TOKEN,
    EngineProcess,
    cached,
    directive,
    prompt_tokens,
    text_of,
)

RULES = system("You are a librarian in a small town by the sea. Answer in plain words. " * 3)
QUESTIONS = ["Why is the sea salty?", "Name a good book.", "What is a tide?"]


@pytest.fixture(scope="module")
def smol(model_folder, engine_redis):
    with EngineProcess(
        model_folder, engine_redis.url.replace("/0", "/1"), kv_tokens=1024
    ) as engine:
        engine.until("ready")
        yield engine


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.9, "seed": 3}], ids=["greedy", "seeded"]
)
async def test_text_is_the_same_cold_partly_cached_wholly_cached_and_batched(smol, sampling):
    def ask(question, cache=None):
        return smol.ask([RULES, user(question)], cache, max_tokens=12, **sampling)

    cache = directive(f"alone {sampling}")
    cold = [await ask(question) for question in QUESTIONS]
    partly = [await ask(question, cache) for question in QUESTIONS]
    wholly = [await ask(question, cache) for question in QUESTIONS]
    batched = await asyncio.gather(*(ask(q, directive(f"batch {sampling}")) for q in QUESTIONS))

    assert all(40 < cached(reply) < prompt_tokens(reply) - 1 for reply in partly[1:])
    assert all(cached(reply) == prompt_tokens(reply) for reply in wholly)
    assert sum(cached(reply) > 40 for reply in batched) == 2
    for replies in (partly, wholly, batched):
        assert list(map(text_of, replies)) == list(map(text_of, cold))


async def test_the_second_turn_reuses_the_first_with_its_reply(smol):
    messages = [system("Be brief."), user("What is the capital of France?")]
    first = await smol.ask(messages, directive("turns"), max_tokens=40)
    assert "Paris" in text_of(first)
    assert first["choices"][0]["finish_reason"] == "stop"

    messages += [assistant(text_of(first)), user("And of Italy?")]
    second = await smol.ask(messages, directive("turns"), max_tokens=40)
    assert cached(second) == first["usage"]["total_tokens"] - 1
    assert text_of(second) == text_of(await smol.ask(messages, max_tokens=40))

    past_the_end = first["usage"]["completion_tokens"] + 2
    longer = await smol.ask(messages[:2], max_tokens=past_the_end, ignore_eos=True)
    assert longer["usage"]["completion_tokens"] == past_the_end


@pytest.fixture(scope="module")
def client(smol):
    with openai.OpenAI(base_url=f"{smol.status.url}/v1", api_key=TOKEN, max_retries=0) as client:
        yield client


def both_ways(client, text, **fields):
    """A reply's choices, after checking that the client makes the same of its stream."""
    request = {"model": "m", "messages": [user(text)], "temperature": 0, "max_tokens": 60} | fields
    whole, state = client.chat.completions.create(**request), ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)

    def gist(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        tokens = choice.logprobs and [each.token for each in choice.logprobs.content]
        return choice.index, choice.message.content or "", calls, tokens, choice.finish_reason

    assert [*map(gist, state.current_completion_snapshot.choices)] == [*map(gist, whole.choices)]
    return whole


WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
def test_a_small_model_is_made_to_call_a_tool(client, choice):
    asked = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    (reply,) = both_ways(client, "Weather in Paris?", **asked).choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert call.function.name in (["weather", "time"] if choice == "required" else ["weather"])
    schema = WEATHER if call.function.name == "weather" else {"const": {}}
    jsonschema.validate(json.loads(call.function.arguments), schema)


async def test_the_turn_after_a_call_reuses_the_call(smol):
    messages, cache = [user("Weather in Paris?")], directive("calls")
    named = {"type": "function", "function": {"name": "weather"}}
    first = await smol.ask(messages, cache, tools=TOOLS, tool_choice=named, max_tokens=60)
    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "21"}
    second = await smol.ask([*messages, message, result], cache, tools=TOOLS, max_tokens=1)
    assert cached(second) > prompt_tokens(first) + 10


def test_a_reply_follows_its_schema(client):
    shape = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    for choice in both_ways(
        client, "Paris?", response_format=shape, n=2, temperature=1, seed=1
    ).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), WEATHER)


def test_each_of_n_choices_is_what_its_seed_gives_alone(client):
    asked = {"temperature": 1.2, "max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    reply = both_ways(client, "Invent a name.", n=3, seed=5, **asked)
    alone = both_ways(client, "Invent a name.", seed=7, **asked)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3
    assert texts[2] == alone.choices[0].message.content
    assert reply.usage.prompt_tokens == alone.usage.prompt_tokens
    listed = reply.choices[0].logprobs.content
    assert b"".join(bytes(each.bytes) for each in listed).decode() == texts[0]
    assert all(0 > each.top_logprobs[0].logprob >= each.logprob for each in listed)


def test_a_completion_has_echo_and_its_own_shape_of_logprobs(client):
    asked = {"model": "m", "prompt": "The capital of France is", "temperature": 0, "max_tokens": 3}
    (choice,) = client.completions.create(**asked, logprobs=2).choices
    listed = choice.logprobs
    assert (listed.tokens[0], "".join(listed.tokens)) == (" Paris", choice.text)
    assert listed.text_offset[:2] == [0, len(" Paris")]
    assert [max(each.values()) for each in listed.top_logprobs] == listed.token_logprobs
    echoed = client.completions.create(**asked, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in echoed) == asked["prompt"] + choice.text
    with pytest.raises(openai.BadRequestError, match="echo"):
        client.completions.create(**asked, echo=True, logprobs=0)
