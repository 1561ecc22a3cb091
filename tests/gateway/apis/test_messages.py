"""Anthropic's Messages API, through its official client."""

import anthropic
import pytest

from gateway.prompt.repairs import attachment_note
from tests.gateway.apis.replies import chunk, event, will_say
from tests.gateway.rig import prose
from tests.messages import assistant, system, user

SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}, "at": {"type": "integer"}}}
CLOCK = {"name": "clock", "description": "Tells the time.", "input_schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}


def text(words):
    return {"type": "text", "text": words}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "clock", "input": {"zone": "Åbo"}}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


@pytest.fixture(params=["whole", "stream"])
def ask(request, claude):
    async def ask(*messages, **fields):
        fields = {"model": "chat", "max_tokens": 50, **fields}
        fields["messages"] = list(messages or [user("Hi")])
        if request.param == "whole":
            return await claude.messages.create(**fields)
        async with claude.messages.stream(**fields) as stream:
            return await stream.get_final_message()

    return ask


async def test_a_reply_has_its_thinking_text_and_calls_in_order(engine, ask):
    calls = [("a", "clock", {"zone": "Åbo"}), ("b", "clock", "")]
    will_say(engine, "Let me look.", thought="They want the time.", calls=calls)
    message = await ask(tools=[CLOCK])
    thinking, said, first, second = message.content
    assert (thinking.thinking, said.text) == ("They want the time.", "Let me look.")
    assert thinking.signature
    assert (first.id, first.name, first.input) == calls[0]
    assert (second.id, second.input) == ("b", {})
    assert (message.model, message.stop_reason) == ("chat", "tool_use")


async def test_input_tokens_leave_out_what_was_cached(engine, ask):
    will_say(engine, "Hello")
    usage = (await ask()).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (36, 64, 9)


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        ({}, "end_turn", None),
        ({"finish": "length"}, "max_tokens", None),
        ({"stop_reason": "END"}, "stop_sequence", "END"),
        ({"matched_stop": "END"}, "stop_sequence", "END"),
        ({"matched_stop": "<|im_end|>"}, "end_turn", None),
        ({"finish": "stop", "calls": [("a", "clock", {})]}, "tool_use", None),
    ],
)
async def test_the_stop_reason_is_anthropics(engine, ask, ending, reason, sequence):
    will_say(engine, "Hello", **ending)
    message = await ask(stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
    assert engine.requests[-1].body["stop"] == ["END"]


async def test_thinking_that_is_turned_off_is_neither_asked_for_nor_shown(engine, ask):
    will_say(engine, "Hello", thought="Hmm.")
    message = await ask(thinking={"type": "disabled"})
    assert [block.type for block in message.content] == ["text"]
    assert engine.requests[-1].body["chat_template_kwargs"]["enable_thinking"] is False


async def test_history_becomes_chat_messages(engine, ask):
    thinking = {"type": "thinking", "thinking": "Two zones.", "signature": "x"}
    await ask(
        user([text("What time is it here?"), IMAGE]),
        assistant([thinking, {"type": "redacted_thinking", "data": "x"}, use("a"), use("b")]),
        user([result("a", [text("Noon"), IMAGE]), result("b", [PDF], is_error=True), text("So?")]),
        system=[text("Be brief."), text("Be kind.")],
    )
    function = {"name": "clock", "arguments": '{"zone": "Åbo"}'}
    calls = [{"id": each, "type": "function", "function": function} for each in "ab"]
    failed = f"The tool failed.\n\n{attachment_note('document')}"
    assert engine.requests[-1].body["messages"] == [
        system("Be brief.\n\nBe kind."),
        user([text("What time is it here?"), IMAGE_PART]),
        {**assistant(None), "reasoning_content": "Two zones.", "tool_calls": calls},
        {"role": "tool", "content": "Noon", "tool_call_id": "a"},
        {"role": "tool", "content": failed, "tool_call_id": "b"},
        user([IMAGE_PART, text("So?")]),
    ]


async def test_settings_become_chats_and_an_engines_own_pass(engine, ask):
    await ask(
        tools=[CLOCK, {"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        output_config={"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}},
        metadata={"user_id": "someone"},
        extra_body={"top_k": 5, "min_p": 0.1},
    )
    sent = engine.requests[-1].body
    (tool,) = sent["tools"]
    assert list(tool["function"]["parameters"]["properties"]) == ["zone", "at"]
    assert (sent["tool_choice"], sent["parallel_tool_calls"]) == ("required", False)
    assert sent["response_format"]["json_schema"]["schema"] == SCHEMA
    assert (sent["reasoning_effort"], sent["top_k"], sent["min_p"]) == ("high", 5, 0.1)
    assert sent["max_tokens"] == 50
    assert not sent.keys() & {"metadata", "output_config"}


async def test_a_last_assistant_message_is_continued(engine, ask):
    await ask(user("Count"), assistant("1, 2,"))
    assert engine.requests[-1].body["continue_final_message"] is True


async def test_an_overflow_has_the_words_that_claude_code_looks_for(engine, ask):
    engine.max_model_len = 100
    with pytest.raises(anthropic.BadRequestError) as refused:
        await ask(user("x" * 2000))
    message = "prompt is too long: 502 tokens > 100 maximum"
    assert refused.value.body["error"] == {"type": "invalid_request_error", "message": message}


async def test_count_tokens_grows_with_the_prompt_and_asks_no_engine(engine, claude):
    async def count(characters, **fields):
        messages = [user(prose("a", characters))]
        counted = await claude.messages.count_tokens(model="chat", messages=messages, **fields)
        return counted.input_tokens

    assert 1000 <= await count(4000) < 1100
    assert await count(4000) < await count(4000, tools=[CLOCK]) < await count(8000)
    assert not engine.requests


@pytest.mark.parametrize(
    "failure", [[], [event({"error": {"message": "out of memory"}})], [b"data: {broken\n\n"]]
)
async def test_a_broken_stream_raises_after_the_text_that_came(engine, claude, failure):
    engine.script = [b"".join([chunk({"content": "Hel"}), *failure])]
    said = []

    async def listen():
        async with claude.messages.stream(model="chat", max_tokens=9, messages=[user("Hi")]) as it:
            async for piece in it.text_stream:
                said.append(piece)

    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        await listen()
    assert said == ["Hel"]


@pytest.mark.parametrize(
    ("change", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "`max_tokens` is required"),
        ({"max_tokens": 0}, 400, "invalid_request_error", "max_tokens"),
        ({"messages": []}, 400, "invalid_request_error", "`messages` is required"),
        ({"messages": [user(7)]}, 400, "invalid_request_error", "messages[0].content"),
        ({"messages": [user([PDF])]}, 400, "invalid_request_error", "`document`"),
        ({"messages": [user("")] * 20_001}, 400, "invalid_request_error", "20000"),
        ({"messages": [user([text("")] * 2001)] * 25}, 400, "invalid_request_error", "50,000"),
        ({"tools": [CLOCK] * 4097}, 400, "invalid_request_error", "4,096 tools"),
        ({"tool_choice": {"type": "tool", "name": "x"}}, 400, "invalid_request_error", "`x`"),
        ({"id_slot": 1}, 400, "invalid_request_error", "id_slot"),
        ({"model": "other"}, 404, "not_found_error", "chat"),
        ({"key": "wrong"}, 401, "authentication_error", "key"),
    ],
)
async def test_refusals_have_anthropics_shape(rig, engine, change, status, kind, words):
    body = {"model": "chat", "max_tokens": 5, "messages": [user("Hi")], **change}
    answer = await rig.post(body, "messages", key=body.pop("key", "key"))
    assert (answer.status, answer.json["type"]) == (status, "error")
    assert answer.json["error"]["type"] == kind
    assert words in answer.message
    assert not engine.requests
