"""What an engine answers, whole and as a stream, for a mock to give."""

import json

DONE = b"data: [DONE]\n\n"
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 64},
    "completion_tokens_details": {"reasoning_tokens": 3},
}


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def chunk(delta, **choice):
    return event({"choices": [{"index": 0, "delta": delta, **choice}]})


def call_delta(index, arguments=None, name=None, id=None):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


def stream(*deltas, finish="stop", **choice):
    ending = [chunk({}, finish_reason=finish, **choice), event({"choices": [], "usage": USAGE})]
    return [chunk({"role": "assistant", "content": ""}), *map(chunk, deltas), *ending, DONE]


def will_say(engine, text="", thought="", calls=(), finish=None, **choice):
    """Sets the engine's next replies. A call is an id, a name and arguments."""
    finish = finish or ("tool_calls" if calls else "stop")
    deltas = [{"reasoning_content": piece} for piece in _pieces(thought)]
    deltas += [{"content": piece} for piece in _pieces(text)]
    listed = []
    for index, (call_id, name, arguments) in enumerate(calls):
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        deltas.append(call_delta(index, "", name, call_id))
        deltas += [call_delta(index, piece) for piece in _pieces(arguments)]
        function = {"name": name, "arguments": arguments}
        listed.append({"id": call_id, "type": "function", "function": function})
    engine.script = stream(*deltas, finish=finish, **choice)

    message = {"role": "assistant", "content": text or None, "tool_calls": listed}
    choices = [{"message": {**message, "reasoning": thought}, "finish_reason": finish, **choice}]
    whole = (200, {"choices": choices, "usage": USAGE})
    engine.respond = lambda body: None if body.get("stream") else whole


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]
