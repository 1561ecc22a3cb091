"""Refusals that the gateway can mend, and the overflow error that it cannot."""

import json

import pytest

from gateway.errors import ContextLengthExceeded, MaxTokensTooLarge
from gateway.upstream.errors import refusal
from tests.gateway.rig import prose
from tests.messages import user

WINDOW = "This model's maximum context length is 8192 tokens. However, "
CROWDED = WINDOW + "you requested 4096 output tokens and your prompt contains 5000 input tokens"


@pytest.mark.parametrize(
    ("error", "tokens"),
    [
        (WINDOW + "your request has 9000 input tokens.", 9000),
        (WINDOW + "your messages resulted in 9000 tokens.", 9000),
        (WINDOW + "you requested 9100 tokens (9000 in the messages, 100 in the completion).", 9000),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", 9000),
        ("The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 9000),
        ("`inputs` must have less than 8192 tokens. Given: 9000", 9000),
        ({"message": "exceeds the context size", "n_prompt_tokens": 9000, "n_ctx": 8192}, 9000),
        (WINDOW + "your prompt is longer.", 8500),
    ],
)
def test_each_engines_overflow_gives_the_window_and_the_prompt(error, tokens):
    found = refusal(400, json.dumps({"error": error}).encode(), b"", 8500, None)
    assert (type(found), found.window, found.prompt_tokens) == (ContextLengthExceeded, 8192, tokens)


def test_a_prompt_that_fits_without_its_reply_is_only_crowded():
    assert type(refusal(400, CROWDED.encode(), b"", 1, None)) is MaxTokensTooLarge


async def test_too_long_a_prompt_gets_openais_overflow_error(rig):
    engine = await rig.start(max_model_len=100)
    answer = await rig.chat(user(prose("long", 2000)), max_tokens=10)
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 100 tokens" in answer.message
    assert len(engine.requests) == 1
    rig.state.index.flush()
    assert rig.state.index.endpoints[engine.url].tree.used == 0


async def test_an_error_in_place_of_a_streams_first_event_gets_its_status(rig):
    error = {"error": {"message": WINDOW + "it has 9000 input tokens", "code": 400}}
    await rig.start(script=[b"data: %b\n\n" % json.dumps(error).encode()])
    answer = await rig.chat(stream=True)
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")


async def test_a_max_tokens_that_no_longer_fits_is_dropped(rig):
    def respond(body):
        return (400, {"error": {"message": CROWDED}}) if "max_tokens" in body else None

    engine = await rig.start(respond=respond)
    assert (await rig.chat(max_tokens=4096)).status == 200
    engine.refusal = (400, {"error": {"message": CROWDED}})
    assert (await rig.chat(max_tokens=4096)).status == 400
    assert len(engine.requests) == 4


async def test_an_engine_that_insists_on_its_one_name_is_given_it(rig):
    def respond(body):
        missing = {"error": {"message": f"The model `{body['model']}` does not exist."}}
        return None if body["model"] == "mock-model" else (404, missing)

    engine = await rig.start(respond=respond)
    assert [(await rig.chat()).status for _ in range(2)] == [200, 200]
    assert [request.body["model"] for request in engine.requests] == ["chat", *["mock-model"] * 2]


async def test_an_unknown_server_is_no_longer_sent_the_fields_it_refuses(rig):
    def respond(body):
        for name in body.keys() - {"model", "messages"}:
            return 400, {"error": {"message": f"Unrecognized request argument supplied: {name}"}}
        return None

    engine = await rig.start(owned_by="someone", respond=respond)
    assert (await rig.chat()).status == 200
    engine.requests.clear()
    assert (await rig.chat()).status == 200
    assert len(engine.requests) == 1
    assert "refuses cache_salt" in rig.status_of(engine).advice
    assert (await rig.chat(novel=1)).status == 400


async def test_a_clients_mistake_cannot_turn_the_salt_off(rig):
    def respond(body):
        return (400, {"error": "Unknown field cache_salty"}) if "cache_salty" in body else None

    engine = await rig.start(owned_by="someone", respond=respond)
    assert (await rig.chat(cache_salty=1)).status == 400
    await rig.chat()
    assert "cache_salt" in engine.requests[-1].body
