import json
import subprocess

import openai
import pytest

from tests.ace_fleet.chat import Conversation, text
from tests.parts import wait_for


def test_the_printed_curl_line_gets_an_answer(fleet):
    [line] = [line for line in fleet.output.splitlines() if line.startswith("curl ")]
    reply = json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"].strip()


def test_a_streamed_answer_makes_sense(fleet):
    stream = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key).chat.completions.create(
        model="default",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=0,
        max_tokens=12,
        stream=True,
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def test_greedy_text_is_the_same_cold_partly_cached_and_wholly_cached(fleet):
    system, question = "You answer briefly. " + text(100, 1), "Name three colours."
    key, other = fleet.new_key("greedy"), fleet.new_key("greedy-partly")
    cold = Conversation(fleet.url, key, system).say(question, 16)
    whole = Conversation(fleet.url, key, system).say(question, 16)
    Conversation(fleet.url, other, system).say("Name a river.")
    partly = Conversation(fleet.url, other, system).say(question, 16)
    assert 0 == cold.cached < partly.cached < whole.cached == cold.usage.prompt_tokens
    assert cold.reply == partly.reply == whole.reply


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("radix", [False, True])
def test_the_skills_decide_what_a_second_turn_reuses(fleet, prefix, radix):
    key = fleet.new_key(
        f"skills-{prefix}-{radix}", prefix_kv_cache=prefix, radix_cache_attention=radix
    )
    chat = Conversation(fleet.url, key, text(100, 2)).say(text(50, 3))
    first = chat.usage
    assert chat.cached == 0  # though other tenants have sent the very same
    chat.say("And then?")
    if radix:
        assert chat.cached >= first.total_tokens - 1  # the reply too
    elif prefix:
        assert 100 <= chat.cached < 110
    else:
        assert chat.cached == 0


def test_each_conversation_stays_on_its_engine_and_both_engines_work(fleet):
    key = fleet.new_key("two-engines")
    # An engine that earlier tests left behind may rightly get the first five.
    chats = [Conversation(fleet.url, key, text(30, seed)).say("Hello.", 2) for seed in range(8)]
    homes = [chat.endpoint for chat in chats]
    assert len(set(homes)) == 2
    for _ in range(2):
        assert [chat.say("Go on.", 2).endpoint for chat in chats] == homes
        assert all(chat.cached > 30 for chat in chats)


def test_a_request_is_recorded_and_its_prefix_is_in_the_tree(fleet):
    chat = Conversation(fleet.url, fleet.new_key("recorded"), text(60, 4)).say("Hi.").say("More.")

    def record():
        return [r for r in fleet.admin("requests")["results"] if r["id"] == chat.request_id]

    [found] = wait_for(record)
    assert (found["status"], found["endpoint"]) == (200, chat.endpoint)
    assert (found["prompt_tokens"], found["cached_tokens"]) == (
        chat.usage.prompt_tokens,
        chat.cached,
    )
    [tree] = [t for t in fleet.admin("cache/tree")["endpoints"] if t["url"] == chat.endpoint]
    assert (tree["exact"], tree["capacity_tokens"]) == (True, 2048)
    assert tree["used_tokens"] == sum(node["tokens"] for node in tree["nodes"])
    mine = sum(node["tokens"] for node in tree["nodes"] if node["tenant"] == "recorded")
    assert mine >= chat.usage.prompt_tokens


def test_too_long_a_prompt_is_refused_with_the_window(fleet):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens"):
        Conversation(fleet.url, fleet.key, text(3000, 5)).say("Hello.")


def test_an_engine_refuses_a_dev_key(fleet):
    engine = Conversation(fleet.url, fleet.key, "Be brief.").say("Hello.", 1).endpoint
    with pytest.raises(openai.AuthenticationError):
        Conversation(engine, fleet.key, "Be brief.").say("Hello.")
