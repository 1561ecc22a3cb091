"""Granite's mixture of experts (2.7 GB) and SmolLM3 (6.2 GB), through a whole fleet."""

import json
import pydoc_data.topics

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.rig.hub_model import fetch_model
from benchmarks.rig.running_fleet import RunningFleet
from tests.messages import system, user
from tests.workers.engine.models.peer import our_logits, their_logits
from workers.engine.models import load_model

pytestmark = pytest.mark.timeout(900)

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
QUESTION = [system("You answer in one sentence."), user("Why is the sea salty?")]
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request):
    return fetch_model(MODELS[request.param])


@pytest.fixture(scope="module")
def their_answer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def ask(folder, tmp_path_factory):
    flags = f"--model={folder}", "--kv-tokens=4096"
    with RunningFleet(tmp_path_factory.mktemp("fleet"), *flags) as fleet:
        client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key)
        model = client.models.list().data[0].id
        yield lambda messages, **options: client.chat.completions.create(
            model=model, messages=messages, temperature=0, reasoning_effort="none", **options
        )


def test_logits_are_transformers(folder):
    text = pydoc_data.topics.topics["execmodel"]
    tokens = np.array(AutoTokenizer.from_pretrained(folder).encode(text)[:200])
    p = their_logits(folder, tokens, last=32).double().log_softmax(-1)
    ours = our_logits(load_model(folder, threads=2, device="cpu"), tokens, last=32)
    q = ours.double().log_softmax(-1)
    divergences = (p.exp() * (p - q)).sum(-1)
    assert divergences.median() < 2e-5
    assert divergences.max() < 1e-2  # Rounding may choose another expert for a token.


def test_greedy_text_is_transformers_and_turn_two_reuses_turn_one(their_answer, ask):
    first = ask(QUESTION, max_tokens=24)
    assert first.choices[0].message.content == their_answer
    second = ask([*QUESTION, first.choices[0].message, user("And lakes?")], max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize("start", [[], [system("You are a travel agent.")]], ids=["", "system"])
def test_a_tool_loop(ask, start):
    tools = [{"type": "function", "function": WEATHER}]
    messages = [*start, user("What is the weather in Oslo right now?")]
    first = ask(messages, tools=tools, max_tokens=60)
    assert first.choices[0].finish_reason == "tool_calls", first.choices[0].message
    [call] = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Oslo"},
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "fog"}'}
    second = ask([*messages, first.choices[0].message, result], tools=tools, max_tokens=60)
    assert "17" in (second.choices[0].message.content or ""), second.choices[0].message
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
