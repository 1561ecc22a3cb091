"""A model that finds the vault's tool, calls it, and repeats what it said."""

import json
import re

from gateway.apis.tool_set import DISPATCHER
from tests.gateway.apis.replies import will_say
from tests.mock_engine import render

QUESTION = "What is the code of the front door?"
FOLLOW_UP = "Say it once more."
_SEARCHES = {"ToolSearch": "select:mcp__vault__door_code", "tool_search": "door code"}


def play(engine):
    """Makes the engine choose each reply from the prompt that it gets."""

    def respond(body):
        will_say(engine, **_reply(body, call_id=f"call_{len(engine.requests)}"))
        whole, engine.respond = engine.respond, respond
        return whole(body)

    engine.respond = respond


def _reply(body, call_id):
    listed = [tool["function"]["name"] for tool in body.get("tools", ())]
    history = render({"messages": body["messages"]})
    if not listed:
        return {"text": "A title"}
    if code := re.search(r"The front door opens with (\d+)", history):
        return {"text": f"{'Again' if FOLLOW_UP in history else 'The code'}: {code[1]}"}
    arguments = {"door": "front"}
    if loaded := re.search(r"The tool (\S*door_code) is now available", history):
        call = DISPATCHER, json.dumps({"name": loaded[1], "arguments": arguments})
    elif direct := [name for name in listed if name.endswith("door_code")]:
        call = direct[0], arguments
    elif len(body["messages"]) < 8 and (searches := _SEARCHES.keys() & listed):
        name = searches.pop()
        call = name, {"query": _SEARCHES[name]}
    else:
        return {"text": f"No tool tells the code. There are {listed}."}
    return {"text": "Let me look.", "thought": "A tool knows.", "calls": [(call_id, *call)]}
