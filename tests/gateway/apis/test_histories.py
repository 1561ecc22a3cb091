"""What stands in a history never fails a request, and what a request depends on is not dropped."""

import json

import pytest

from tests.gateway.apis.replies import chunk, stream, will_say
from tests.messages import assistant, system, user
from tests.mock_engine import render

URL = "data:image/png;base64,aGk="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": URL}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
CUT = '{"path": "a'
CLOCK = {"type": "function", "name": "clock"}


def chat_call(call_id, arguments="{}"):
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {**assistant(None), "tool_calls": [call]}


def screenshot_turn(path, call_id):
    """A call and its result, which is an image."""
    if path == "messages":
        use = {"type": "tool_use", "id": call_id, "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": [IMAGE]}
        return [assistant([use]), user([result])]
    if path == "responses":
        image = {"type": "input_image", "image_url": URL}
        return [
            {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call_id, "output": [image]},
        ]
    return [chat_call(call_id), {"role": "tool", "tool_call_id": call_id, "content": [IMAGE_PART]}]


async def send(rig, path, history, **fields):
    name = "input" if path == "responses" else "messages"
    return await rig.post({"model": "chat", "max_tokens": 9, name: history, **fields}, path)


def refuse_images(engine, status, message, allowed=0):
    refusal = status, {"error": {"message": message}}
    engine.respond = lambda body: refusal if json.dumps(body).count(URL) > allowed else None


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("messages", 400, "mock-model is not a multimodal model"),
        ("responses", 500, "image input is not supported - hint: you may need the mmproj"),
        ("chat/completions", 400, "Model only supports text input; received 'image_url'."),
    ],
)
async def test_a_text_model_gets_a_note_for_a_tools_image(rig, engine, path, status, words):
    refuse_images(engine, status, words)
    history = [user("Look.")]
    for call_id in "ab":
        history += screenshot_turn(path, call_id)
        assert (await send(rig, path, history)).status == 200
    _, first, second = [render(each.body) for each in engine.requests]  # refused only once
    assert (second.startswith(first), second.count("image is left out")) == (True, 2)


async def test_an_image_that_the_user_asks_about_is_refused_but_only_on_that_turn(rig, engine):
    refuse_images(engine, 400, "mock-model is not a multimodal model")
    for _ in range(2):
        assert "multimodal" in (await send(rig, "messages", [user([IMAGE])])).message
    assert (await send(rig, "messages", [user([IMAGE, PDF]), user("Never mind.")])).status == 200


async def test_a_model_that_takes_few_images_gets_the_newest(rig, engine):
    refuse_images(engine, 400, "At most 1 image(s) may be provided in one prompt.", allowed=1)
    history = [user("Look."), *screenshot_turn("messages", "a"), *screenshot_turn("messages", "b")]
    assert (await send(rig, "messages", history)).status == 200
    assert engine.requests[-1].body["messages"][-1] == user([IMAGE_PART])


WORDS = "Mind the gap."
TEXT = [{"type": "input_text", "text": WORDS}]
ADDITION = {"type": "tool_definition", "definition": {"name": "f", "description": WORDS}}
NEW_KINDS = [
    ("messages", system([{"type": "tool_addition", "tool": ADDITION}])),
    ("messages", user([{"type": "hologram", "caption": {"text": WORDS}}])),
    ("messages", assistant([{"type": "server_tool_use", "id": "a", "input": {"query": WORDS}}])),
    ("messages", assistant([{"type": "compaction", "content": WORDS}])),
    ("messages", user([{"type": "tool_result", "tool_use_id": "lost", "content": WORDS}])),
    ("messages", {"role": "narrator", "content": WORDS}),
    ("responses", {"type": "agent_message", "author": "/root/scout", "content": TEXT}),
    ("responses", {"type": "hologram", "caption": WORDS, "encrypted_content": "x" * 400}),
    ("responses", {"type": "web_search_call", "action": {"type": "search", "query": WORDS}}),
    ("responses", {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": WORDS}]}),
    ("responses", {"type": "function_call_output", "output": WORDS}),
    ("responses", user([{"type": "input_file", "file_id": "f"}, *TEXT])),
]


async def test_the_text_of_any_item_reaches_the_model(rig, engine):
    for path, item in NEW_KINDS:
        answer = await send(rig, path, [user("Hi"), assistant("Yes?"), item, user("Go on.")])
        prompt = render(engine.requests[-1].body)
        assert (answer.status, WORDS in prompt, "x" * 400 in prompt) == (200, True, False), item


async def test_arguments_that_were_cut_reach_the_engine_as_json(rig, engine):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": CUT}
    for path, item in [("responses", call), ("chat/completions", chat_call("a", CUT))]:
        await send(rig, path, [user("Hi"), item, user("Go on.")])
        (sent,) = engine.requests[-1].body["messages"][1]["tool_calls"]
        assert json.loads(sent["function"]["arguments"]) == {"invalid_json": CUT}


@pytest.mark.parametrize("in_parts", [False, True])
async def test_the_billing_line_is_dropped_from_chat(rig, engine, in_parts):
    for turn in range(2):
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={turn};", "Be brief."]
        content = [{"type": "text", "text": line} for line in lines]
        await rig.chat(system(content if in_parts else "\n".join(lines)), user("Hi"))
    first, second = [each.body for each in engine.requests]
    assert (first, render(first)) == (second, "<system>Be brief.\n<user>Hi")


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search"),
        ("messages", {"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"tools": [CLOCK, {"type": "file_search"}]}, "file_search"),
        ("responses", {"tools": [CLOCK], "tool_choice": {"type": "web_search"}}, "web_search"),
        ("responses", {"top_logprobs": 2}, "top_logprobs"),  # which this engine does not give
        ("chat/completions", {"web_search_options": {}}, "web_search_options"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(rig, engine, path, fields, name):
    answer = await send(rig, path, [user("Hi")], **fields)
    assert (answer.status, name in answer.message) == (400, True)


async def test_responses_give_the_log_probabilities_of_their_text(engine, gpt):
    best = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
    tag = {"token": "</think>", "logprob": -0.1}
    logprobs = {"content": [tag, best | {"top_logprobs": [best]}]}
    will_say(engine, "Hi", logprobs=logprobs)
    engine.script = [chunk({"content": "Hi"}, logprobs=logprobs), *stream()]
    whole = await gpt.responses.create(model="chat", input="Hi", top_logprobs=1)
    async with gpt.responses.stream(model="chat", input="Hi", top_logprobs=1) as events:
        streamed = await events.get_final_response()
    for response in (whole, streamed):
        (token,) = response.output[0].content[0].logprobs
        assert (token.token, token.top_logprobs[0].logprob) == ("Hi", -0.5)
    assert engine.requests[0].body.items() >= {("logprobs", True), ("top_logprobs", 1)}


async def test_anthropics_client_finds_the_request_id(claude):
    message = await claude.messages.create(model="chat", max_tokens=9, messages=[user("Hi")])
    assert message._request_id.startswith("req_")
