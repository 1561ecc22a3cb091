"""Tool loops shaped as real agents send them: each prompt extends the last, on one engine."""

from itertools import pairwise

import pytest

from bus.catalog import Rule
from tests.gateway.apis.replies import will_say
from tests.gateway.rig import prose
from tests.messages import assistant, system, user

TURNS = 4
INSTRUCTIONS = prose("instructions", 6000)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
async def engine(rig):
    """The first of three."""
    first = await rig.start(engines=3)
    wildcard = Rule(id=2, model_alias="claude-*", destination="pool", upstream_model="mock-model")
    await rig.publish(rules=(*rig.catalog.rules, wildcard))
    return first


def will_call(rig, turn, *more):
    calls = [(f"call_{turn}", "read", {"path": f"{turn}.py"}), *more]
    for engine in rig.engines:
        will_say(engine, "Reading on.", f"Step {turn}.", calls)


def check_loop(rig):
    """Returns the last body that the engine got."""
    (home,) = [engine for engine in rig.engines if engine.requests]
    assert len(home.requests) == TURNS
    for before, after in pairwise(home.requests):
        earlier = before.body["messages"]
        assert after.body["messages"][: len(earlier)] == earlier
        assert after.body["tools"] == before.body["tools"]
        assert after.cached_tokens >= before.prompt_tokens - 16
    last = home.requests[-1].body
    assert "system" not in [message["role"] for message in last["messages"][1:]]
    return last


async def test_claude_code(rig, claude):
    history = [user("Fix the bug.")]
    for turn in range(TURNS):
        will_call(rig, turn)
        billing = f"x-anthropic-billing-header: cc_version=2.1.177; cc_entrypoint=cli; cch={turn};"
        reminder = f"<total_tokens>{9000 - turn} tokens left</total_tokens>"
        async with claude.beta.messages.stream(
            model="claude-opus-4-8",
            max_tokens=32_000,
            system=[{"type": "text", "text": each, **MARK} for each in (billing, INSTRUCTIONS)],
            messages=[*history, system([{"type": "text", "text": reminder, **MARK}])],
            tools=[{"name": "read", "input_schema": SCHEMA, **(MARK if turn % 2 else {})}],
            thinking={"type": "adaptive"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "someone"},
        ) as stream:
            reply = await stream.get_final_message()
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id}
        result["content"] = prose(turn, 900)
        history += [system(reminder), assistant(reply.content), user([result])]
    messages = check_loop(rig)["messages"]
    assert messages[0] == system(INSTRUCTIONS)
    assert messages[-1] == user(reminder)
    assert messages[2]["reasoning_content"] == "Step 0."


async def test_codex(rig, gpt):
    function = {"type": "function", **FUNCTION, "strict": False}
    tools = [
        function,
        {"type": "custom", "name": "apply_patch", "description": "Edits files."},
        {"type": "namespace", "name": "mcp__docs", "description": "Docs.", "tools": [function]},
        {"type": "web_search", "external_web_access": False},
    ]
    opening = [("developer", "Sandboxed."), ("user", "<environment_context/>"), ("user", "Fix it.")]
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": words}]}
        for role, words in opening
    ]
    for turn in range(TURNS):
        patch = (f"patch_{turn}", "apply_patch", {"input": "*** Begin Patch\n"})
        will_call(rig, turn, patch, (f"docs_{turn}", "mcp__docs__read", {}))
        events = await gpt.responses.create(
            model="chat",
            instructions=INSTRUCTIONS,
            input=items,
            tools=tools,
            tool_choice="auto",
            parallel_tool_calls=True,
            reasoning={"effort": "medium", "summary": "auto"},
            include=["reasoning.encrypted_content"],
            prompt_cache_key="a thread",
            store=False,
            stream=True,
            extra_body={"client_metadata": {"turn": str(turn)}},
        )
        # Codex builds its history from these events alone, and leaves out the items' ids.
        done = [event.item async for event in events if event.type == "response.output_item.done"]
        items += [item.model_dump(exclude={"id", "status"}) for item in done]
        items += [
            {"type": f"{call.type}_output", "call_id": call.call_id, "output": prose(turn, 300)}
            for call in done[2:]
        ]
    said = check_loop(rig)["messages"][2]
    assert (said["content"], said["reasoning_content"]) == ("Reading on.", "Step 0.")
    assert [tuple(call["function"].values()) for call in said["tool_calls"]] == [
        ("read", '{"path": "0.py"}'),
        ("apply_patch", '{"input": "*** Begin Patch\\n"}'),
        ("mcp__docs__read", "{}"),
    ]


async def chat_turn(rig, messages, **fields):
    """The call that the model made, and the usage that came with it."""
    tools = [{"type": "function", "function": FUNCTION}]
    chunks = (await rig.chat(*messages, tools=tools, stream=True, **fields)).events[:-1]
    deltas = [choice["delta"] for each in chunks for choice in each["choices"]]
    pieces = [call for delta in deltas for call in delta.get("tool_calls", ())]
    arguments = "".join(piece["function"]["arguments"] for piece in pieces)
    function = {"name": pieces[0]["function"]["name"], "arguments": arguments}
    return {"id": pieces[0]["id"], "type": "function", "function": function}, chunks[-1].get(
        "usage"
    )


async def test_cline(rig, engine):
    details = {"type": "text", "text": "<environment_details>…</environment_details>"}
    messages = [system(INSTRUCTIONS), user([{"type": "text", "text": "<task>Fix</task>"}, details])]
    for turn in range(TURNS):
        will_call(rig, turn)
        call, usage = await chat_turn(rig, messages, stream_options={"include_usage": True})
        assert usage["prompt_tokens_details"]["cached_tokens"] == 64
        result = {"role": "tool", "tool_call_id": call["id"], "content": prose(turn, 900)}
        messages += [{**assistant(None), "tool_calls": [call]}, result, user([details])]
    assert check_loop(rig)["messages"] == messages[:-3]


async def test_open_webui(rig, engine):
    listed = (await rig.get("/v1/models")).json["data"]
    assert "chat" in [card["id"] for card in listed]
    messages = [user(prose("a pasted document", 4000))]
    for turn in range(TURNS):
        will_call(rig, turn)
        call, usage = await chat_turn(rig, messages)
        assert usage is None
        result = {"role": "tool", "tool_call_id": call["id"], "content": prose(turn, 900)}
        messages += [{**assistant(""), "tool_calls": [call]}, result]
    assert check_loop(rig)["messages"] == messages[:-2]
