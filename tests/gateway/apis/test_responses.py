"""OpenAI's Responses API, through its official client."""

import openai
import pytest

from tests.gateway.apis.replies import chunk, will_say
from tests.messages import assistant, system, user

SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
CLOCK = {"type": "function", "name": "clock", "parameters": SCHEMA, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
TOWN = {"type": "namespace", "name": "mcp__town__", "description": "A town.", "tools": [CLOCK]}


@pytest.fixture(params=["whole", "stream"])
def ask(request, gpt):
    async def ask(input="Hi", **fields):
        if request.param == "whole":
            return await gpt.responses.create(model="chat", input=input, **fields)
        async with gpt.responses.stream(model="chat", input=input, **fields) as stream:
            return [event async for event in stream][-1].response

    return ask


async def test_a_reply_has_its_reasoning_text_calls_and_usage(engine, ask):
    will_say(engine, "Let me look.", "They want the time.", [("a", "clock", {"zone": "UTC"})])
    response = await ask(tools=[CLOCK])
    reasoning, _, call = response.output
    assert reasoning.content[0].text == "They want the time."
    assert (response.status, response.output_text) == ("completed", "Let me look.")
    assert (call.call_id, call.name, call.arguments) == ("a", "clock", '{"zone": "UTC"}')
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (100, 9, 109)
    assert usage.input_tokens_details.cached_tokens == 64
    assert usage.output_tokens_details.reasoning_tokens == 3


async def test_a_summary_that_is_asked_for_holds_the_reasoning(engine, gpt):
    will_say(engine, "Noon.", "They want the time.")
    fields = {"model": "chat", "input": "Hi", "reasoning": {"summary": "auto"}}
    async with gpt.responses.stream(**fields) as stream:
        deltas = [e.delta async for e in stream if e.type.endswith("summary_text.delta")]
        reasoning = (await stream.get_final_response()).output[0]
    assert deltas == [part.text for part in reasoning.summary] == ["They want the time."]


async def test_custom_and_namespaced_tools_go_as_functions_and_come_back_as_they_were(engine, ask):
    patch = '*** Begin Patch\n+"é"'
    will_say(engine, calls=[("a", "apply_patch", {"input": patch}), ("b", "mcp__town__clock", {})])
    custom, nested = (await ask(tools=[PATCH, TOWN, {"type": "web_search"}])).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (nested.type, nested.namespace, nested.name) == ("function_call", "mcp__town__", "clock")
    functions = [tool["function"] for tool in engine.requests[-1].body["tools"]]
    assert [function["name"] for function in functions] == ["apply_patch", "mcp__town__clock"]
    assert GRAMMAR["definition"] in functions[0]["description"]


async def test_a_reply_that_reaches_its_limit_is_incomplete(engine, ask):
    will_say(engine, "Once upon", finish="length")
    response = await ask(max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert engine.requests[-1].body["max_tokens"] == 2


async def test_history_and_settings_become_chats(engine, ask):
    image = {"type": "input_image", "image_url": "data:image/png;base64,aGk="}
    thought = [{"type": "summary_text", "text": "Hmm."}]
    await ask(
        [
            {"role": "developer", "content": "Be kind."},
            user([image]),
            {"type": "reasoning", "summary": thought, "encrypted_content": "x"},
            {"type": "web_search_call", "status": "completed"},
            {"type": "function_call", "call_id": "a", "name": "clock", "arguments": ""},
            assistant([{"type": "output_text", "text": "Wait."}]),
            {"role": "developer", "content": "The sandbox changed."},
            {"type": "function_call_output", "call_id": "a", "output": "Noon"},
        ],
        tools=[CLOCK],
        instructions="Be brief.",
        reasoning={"effort": "minimal"},
        text={"format": {"type": "json_schema", "name": "time", "schema": SCHEMA}},
        tool_choice={"type": "function", "name": "clock"},
        store=False,
    )
    sent = engine.requests[-1].body
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    assert sent["messages"] == [
        system("Be brief.\n\nBe kind."),
        user([{"type": "image_url", "image_url": {"url": image["image_url"]}}]),
        {**assistant("Wait."), "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "content": "Noon", "tool_call_id": "a"},
        user("The sandbox changed."),
    ]
    assert sent["tool_choice"] == {"type": "function", "function": {"name": "clock"}}
    assert sent["response_format"]["json_schema"]["schema"] == SCHEMA
    assert sent["reasoning_effort"] == "low"
    assert not sent.keys() & {"store", "text", "input"}


async def test_a_stream_is_numbered_and_its_deltas_add_up(engine, gpt):
    will_say(engine, "Hello there.", "Hmm, a greeting.", [("a", "clock", {"zone": "UTC"})])
    async with gpt.responses.stream(model="chat", input="Hi", tools=[CLOCK]) as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    snapshots = {event.type: event.snapshot for event in events if hasattr(event, "snapshot")}
    assert snapshots == {
        "response.output_text.delta": final.output_text,
        "response.function_call_arguments.delta": final.output[2].arguments,
    }
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in final.output]
    assert len(set(done)) == 3


async def test_an_overflow_is_a_400_or_in_a_stream_the_failure_that_codex_reads(rig, engine, ask):
    engine.max_model_len = 100
    with pytest.raises(openai.APIError, match="100 tokens") as refused:
        await ask("x" * 2000)
    assert refused.value.code == "context_length_exceeded"
    answer = await rig.post({"model": "chat", "input": "x" * 2000, "stream": True}, "responses")
    assert answer.events[-1]["type"] == "response.failed"
    assert answer.events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert [record.status for record in await rig.usage(2)] == [400, 400]


async def test_a_broken_stream_fails_and_never_completes(rig, engine):
    engine.script = [chunk({"content": "Hel"})]
    answer = await rig.post({"model": "chat", "input": "Hi", "stream": True}, "responses")
    kinds = [event["type"] for event in answer.events]
    assert kinds[-3:] == ["response.output_text.delta", "error", "response.failed"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"input": None}, "`input` is required"),
        ({"input": [{"content": "Hi"}]}, "needs `role`"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "`call_id`"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "`input_file`"),
        ({"tools": [{"type": "function", "function": {"name": "x"}}]}, "`name`"),
        ({"tools": [TOWN, {**CLOCK, "name": "mcp__town__clock"}]}, "Rename one"),
        ({"input": [user([{"type": "input_text"}] * 50_001)]}, "50,000 parts"),
        ({"tools": [TOWN] * 2049}, "4,096 tools"),
        ({"tool_choice": {"type": "web_search"}}, "`tool_choice`"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(rig, engine, change, words):
    answer = await rig.post({"model": "chat", "input": "Hi", **change}, "responses")
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    assert words in answer.message
    assert not engine.requests
