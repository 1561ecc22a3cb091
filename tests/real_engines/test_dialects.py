"""What each dialect claims, held against the engine itself."""

import asyncio
import re

import anthropic
import openai
import pytest

from bus.catalog import Destination, Skills
from gateway.dialects import DIALECTS
from tests.gateway.apis.conftest import STRICT
from tests.gateway.rig import dev_key
from tests.messages import assistant, system, user
from tests.parts import eventually
from tests.real_engines.conftest import START_SECONDS, WINDOW

pytestmark = pytest.mark.timeout(2 * START_SECONDS)

BLOCK = 128  # vLLM on a CPU reuses whole blocks of this many tokens
TEMPLATE_TOKENS = 8  # all prompts begin alike
NO_SKILLS = Skills(prefix_kv_cache=False, radix_cache_attention=False)


@pytest.fixture(autouse=True)
async def gateway(rig, server):
    keys = (dev_key(), dev_key("stranger", 2, "other"), dev_key("plain", 3, skills=NO_SKILLS))
    await rig.publish(destinations=(Destination(name="pool", endpoints=(server.url,)),), keys=keys)
    await rig.add_gateway()


@pytest.fixture
def rules(request):
    """A system prompt of a little over one block, which no other test sends."""
    return f"{hash(request.node.name)}. " + "Answer each question in a few words. " * 17


async def cached(rig, rules, key="key"):
    answer = await rig.chat(system(rules), user("Hi"), key=key, max_tokens=1)
    assert answer.status == 200, answer.body
    return answer.cached


async def test_it_is_detected_with_its_window_and_answers_sensibly(rig, server):
    assert rig.status_of(server).engine == server.name
    answer = await rig.chat(user("What is the capital of France?"), max_tokens=10, temperature=0)
    assert "Paris" in answer.json["choices"][0]["message"]["content"]
    assert (await rig.get("/v1/models")).json["data"][0]["max_model_len"] == WINDOW
    if server.name == "vllm":
        (endpoint,) = rig.state.endpoints
        assert await eventually(lambda: endpoint.capacity_tokens) > WINDOW


async def test_reuse_is_reported_in_replies_streams_and_usage_records(rig, rules):
    assert await cached(rig, rules) < TEMPLATE_TOKENS
    assert await cached(rig, rules) >= BLOCK
    turn = [system(rules), user("Hi"), assistant("Hello."), user("Bye")]
    answer = await rig.chat(
        *turn, max_tokens=2, stream=True, stream_options={"include_usage": True}
    )
    assert answer.events[-2]["usage"]["prompt_tokens_details"]["cached_tokens"] >= BLOCK
    await rig.chat(*turn, max_tokens=2, stream=True)
    assert [record.cached_tokens >= BLOCK for record in await rig.usage(4)] == [0, 1, 1, 1]


@pytest.mark.parametrize("place", ["system", "user", "completion"])
async def test_a_tenants_counts_and_work_do_not_depend_on_what_another_wrote(
    rig, server, rules, place
):
    async def ask(key, lock, code):
        text = f"My {lock} code is {code}. {rules}"
        body = {
            "system": {"messages": [system(text), user("Hi")]},
            "user": {"messages": [user(text)]},
            "completion": {"prompt": text},
        }[place]
        path = "completions" if place == "completion" else "chat/completions"
        answer = (await rig.post({"model": "chat", "max_tokens": 1, **body}, path, key=key)).json
        usage = answer["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        # llama.cpp also says how many tokens it computed, which is what takes the time.
        return cached, answer.get("timings", {}).get("prompt_n")

    async def what_the_stranger_sees(lock):
        seen = set()
        for guess in ("9999", "4999", "4799", "4711"):
            await ask("key", lock, "4711")
            seen.add(await ask("stranger", lock, guess))
            await ask("stranger", lock, "0000")
        return seen

    assert len(await what_the_stranger_sees("door")) == 1
    if not DIALECTS[server.name].salted_routes:
        sharing = Destination(name="pool", endpoints=(server.url,), tenant_mark="never")
        await rig.publish(destinations=(sharing,))
        assert len(await what_the_stranger_sees("safe")) == 4


async def test_with_skills_off_nothing_is_reused(rig, rules):
    await cached(rig, rules)
    assert [await cached(rig, rules, key="plain") for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("words", [2 * WINDOW, 50 * WINDOW])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_overflow_names_the_window_in_each_apis_words(rig, words, stream):
    body = {"model": "chat", "messages": [user("one " * words)], "max_tokens": 32_000}
    chat = await rig.post({**body, "stream": stream})
    assert (chat.status, chat.json["error"]["code"]) == (400, "context_length_exceeded")
    messages = await rig.post({**body, "stream": stream}, "messages")
    counted, uncounted = rf"\d+ tokens > {WINDOW} maximum", f"the maximum is {WINDOW} tokens"
    assert re.fullmatch(f"prompt is too long: ({counted}|{uncounted})", messages.message)


async def test_messages_reuse_a_turn_despite_a_billing_line_and_too_large_a_limit(rig, rules):
    history = [user("What is the capital of France?")]
    async with anthropic.AsyncAnthropic(base_url=rig.url, **STRICT) as client:
        for turn in range(2):
            async with client.messages.stream(
                model="chat",
                max_tokens=32_000,
                stop_sequences=[".", "\n"],
                system=f"x-anthropic-billing-header: cch={turn};\n{rules}",
                messages=history,
                extra_body={"temperature": 0},
            ) as stream:
                reply = await stream.get_final_message()
            assert reply.content[0].text
            history += [assistant(reply.content), system("Be brief."), user("And of Italy?")]
    assert reply.usage.cache_read_input_tokens >= BLOCK > reply.usage.input_tokens


async def test_a_translated_tool_loop_is_accepted_and_reused(rig, rules):
    tools = [{"type": "custom", "name": "shell"}, {"type": "web_search"}]
    items = [system(rules), user("List the files.")]
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", **STRICT) as client:
        for turn in "ab":
            response = await client.responses.create(
                model="chat",
                input=items,
                tools=tools,
                parallel_tool_calls=False,
                reasoning={"effort": "low"},
                max_output_tokens=4,
            )
            items += [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Use ls."}]},
                {"type": "custom_tool_call", "call_id": turn, "name": "shell", "input": "ls"},
                {"type": "custom_tool_call_output", "call_id": turn, "output": "README.md"},
            ]
    assert response.usage.input_tokens_details.cached_tokens >= BLOCK


async def test_a_restart_empties_the_index(rig, server, rules):
    await cached(rig, rules)
    index = rig.state.index

    def held():
        return sum(holdings.tree.used for holdings in index.endpoints.values())

    await eventually(held)
    await asyncio.to_thread(server.kill)
    await eventually(lambda: not rig.status_of(server).healthy)
    await asyncio.to_thread(server.start)
    await eventually(lambda: rig.status_of(server).healthy and not held())
    assert await cached(rig, rules) == 0
