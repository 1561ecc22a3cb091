"""Refusals that the gateway can mend, and the overflow error that it cannot."""

import json

import pytest

from bus.catalog import Destination, Rule
from tests.gateway.rig import prose
from tests.messages import assistant, user

WINDOW = "This model's maximum context length is 8192 tokens. However, "
CROWDED = WINDOW + "you requested 4096 output tokens and your prompt contains 5000 input tokens"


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
    assert ["max_tokens" in each.body for each in engine.requests] == [True, False, False]


async def test_an_agents_constant_limit_sends_each_turn_once(rig):
    engine = await rig.start(max_model_len=131_072)
    history = [user(prose("task", 60_000))]
    for _ in range(3):
        assert (await rig.chat(*history, max_tokens=128_000)).status == 200
        history += [assistant("Done."), user("Next.")]
    assert ["max_tokens" in each.body for each in engine.requests] == [False] * 3


async def test_a_limit_that_may_fit_is_kept(rig):
    def respond(body):
        return (400, {"error": {"message": CROWDED}}) if body.get("max_tokens") == 4096 else None

    engine = await rig.start(max_model_len=8192, respond=respond)
    await rig.chat(max_tokens=4096)
    await rig.chat(max_tokens=10)
    await rig.chat(user("Another conversation"), max_tokens=5000)
    assert [each.body.get("max_tokens") for each in engine.requests] == [4096, None, 10, 5000]


@pytest.mark.parametrize(("window", "status", "sent"), [(10_000, 200, 1), (100, 400, 0)])
async def test_a_fallback_with_a_larger_window_serves_an_overflow(rig, window, status, sent):
    await rig.start(engines=2, max_model_len=100)
    spare = await rig.add_engine(max_model_len=window)
    await rig.publish(
        destinations=(*rig.catalog.destinations, Destination(name="big", endpoints=(spare.url,))),
        rules=(*rig.catalog.rules, Rule(id=2, model_alias="chat", destination="big", priority=1)),
    )
    assert (await rig.chat(user(prose("long", 2000)), max_tokens=500)).status == status
    assert sum(len(engine.requests) for engine in rig.engines[:2]) <= 1
    assert [each.body["max_tokens"] for each in spare.requests] == [500] * sent


async def test_llama_cpps_full_pool_is_tried_elsewhere_and_is_no_overflow(rig):
    full = (500, {"error": {"code": 500, "message": "Context size has been exceeded."}})
    await rig.start(engines=2, owned_by="llamacpp", refusal=full)
    for _ in range(4):
        answer = await rig.chat()
        assert (answer.status, answer.json["error"]["code"]) == (503, "engine_busy")
    assert [len(engine.requests) for engine in rig.engines] == [4, 4]
    rig.engines[0].refusal = None
    assert {(await rig.chat(user(f"{n}?"))).status for n in range(6)} == {200}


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
