"""A tool loaded in mid-conversation is callable, and leaves the earlier prompt as it was."""

from itertools import pairwise

import pytest

from gateway.apis.tool_set import DISPATCHER
from tests.gateway.apis.replies import will_say
from tests.messages import assistant, user
from tests.mock_engine import render

SCHEMA = {"type": "object", "properties": {"door": {"type": "string"}}}
ARGUMENTS = {"door": "front"}
DESCRIPTION = "Tells the code of a door."
CODE = {"name": "code", "description": DESCRIPTION, "defer_loading": True}


def will_call(engine, name, dispatched):
    call = (DISPATCHER, {"name": name, "arguments": ARGUMENTS}) if dispatched else (name, ARGUMENTS)
    will_say(engine, calls=[("b", *call)])


def check_prompts(engine):
    prompts = [render(each.body) for each in engine.requests]
    assert [DESCRIPTION in prompt for prompt in prompts] == [False, True, True]
    assert all(after.startswith(before) for before, after in pairwise(prompts))


@pytest.mark.parametrize(
    ("search", "declared_at_once", "dispatched"),
    [("ToolSearch", False, True), ("find", True, True), ("find", True, False)],
)
async def test_messages(engine, claude, search, declared_at_once, dispatched):
    tools = [{"name": search, "input_schema": SCHEMA}, CODE | {"input_schema": SCHEMA}]
    history = [user("Open the door.")]

    async def turn(tools, result):
        fields = {"model": "chat", "max_tokens": 9, "messages": history, "tools": tools}
        async with claude.messages.stream(**fields) as stream:
            (call,) = (await stream.get_final_message()).content
        answer = {"type": "tool_result", "tool_use_id": call.id, "content": result}
        history.extend([assistant([call]), user([answer])])
        return call

    will_say(engine, calls=[("a", search, {})])
    reference = {"type": "tool_reference", "tool_name": "code"}
    await turn(tools if declared_at_once else tools[:1], [reference])
    will_call(engine, "code", dispatched)
    call = await turn(tools, "4711")
    assert (call.name, call.input) == ("code", ARGUMENTS)
    await turn(tools, "4711")
    check_prompts(engine)


@pytest.mark.parametrize("dispatched", [True, False])
async def test_responses(engine, gpt, dispatched):
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    function = {"type": "function", "parameters": SCHEMA, **CODE}
    found = {"type": "namespace", "name": "vault", "description": "", "tools": [function]}
    items = [user("Open the door.")]

    async def turn():
        (call,) = (await gpt.responses.create(model="chat", input=items, tools=[search])).output
        items.append(call.model_dump())
        return call

    will_say(engine, calls=[("a", "tool_search", {"query": "door"})])
    call = await turn()
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "door"})
    items.append({"type": "tool_search_output", "call_id": "a", "tools": [found]})
    will_call(engine, "vault__code", dispatched)
    call = await turn()
    assert (call.namespace, call.name, call.arguments) == ("vault", "code", '{"door": "front"}')
    items.append({"type": "function_call_output", "call_id": "b", "output": "4711"})
    await turn()
    check_prompts(engine)


async def test_tools_of_the_default_namespace_keep_their_names(rig, engine):
    patch = {"type": "custom", "name": "apply_patch"}
    tools = [{"type": "namespace", "name": "functions", "tools": [patch]}]
    will_say(engine, calls=[("a", "apply_patch", {"input": "+"})])
    body = {"model": "chat", "input": [{"type": "additional_tools", "tools": tools}, user("Fix.")]}
    (call,) = (await rig.post(body, "responses")).json["output"]
    assert (call["type"], call["namespace"]) == ("custom_tool_call", "functions")


@pytest.mark.parametrize(("owner", "listed"), [("ace", ["a", "b"]), ("vllm", ["b"])])
async def test_only_allowed_tools_can_be_called(rig, owner, listed):
    engine = await rig.start(owned_by=owner)
    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    body = {"model": "chat", "input": "Hi", "tools": tools, "tool_choice": choice}
    await rig.post(body, "responses")
    sent = engine.requests[-1].body
    assert [tool["function"]["name"] for tool in sent["tools"]] == listed
    assert (sent["tool_choice"] == "required") == (owner == "vllm")
