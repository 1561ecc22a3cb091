"""With a real model, the cache and the batch change nothing but the time."""

import asyncio

import pytest

from tests.workers.engine.parts import (
    EngineProcess,
    assistant,
    cached,
    directive,
    prompt_tokens,
    system,
    text_of,
    user,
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
    assert all(cached(reply) == prompt_tokens(reply) - 1 for reply in wholly)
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
