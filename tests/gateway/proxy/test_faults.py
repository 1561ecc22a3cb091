"""Engines refuse and die, and clients hang up."""

import asyncio

import pytest

from bus.catalog import Destination, Rule
from tests.gateway.rig import dev_key, prose
from tests.messages import user
from tests.parts import eventually

STREAM = {"model": "chat", "messages": [user("Hello")], "stream": True}


async def home_and_other(rig):
    """The engine that a document lives on, the other one, and a question about the document."""
    question = user(prose("document", 4000))
    home = rig.engine_at((await rig.chat(question)).endpoint)
    return home, next(engine for engine in rig.engines if engine is not home), question


@pytest.mark.parametrize(("fault", "stream"), [("hang", True), ("stall", True), ("hang", False)])
async def test_a_hang_up_cancels_the_call_and_is_recorded(rig, fault, stream):
    engine = await rig.start(fault=fault)
    await rig.publish(keys=(dev_key(max_concurrent=1),))
    request = asyncio.create_task(rig.post({**STREAM, "stream": stream}))
    await eventually(lambda: engine.active)
    if fault == "stall":
        await eventually(lambda: rig.state.in_flight.of(engine.url) == (1, 0))
    request.cancel()
    await eventually(lambda: engine.cancelled == 1)
    (record,) = await rig.usage(1)
    assert (record.status, record.endpoint) == (499, engine.url)
    assert record.completion_tokens == (1 if fault == "stall" else None)
    assert (record.prompt_tokens, record.cached_tokens) == (5, None)  # by the gateway's estimate
    assert not rig.state.in_flight.busy
    assert rig.status_of(engine).healthy


async def test_an_engines_400_passes_through_and_is_no_fault_of_the_endpoint(rig):
    refusal = {"error": {"message": "temperature is too hot", "novel": 1}}
    await rig.start(engines=2, refusal=(400, refusal))
    for _ in range(50):
        answer = await rig.chat()
        assert (answer.status, answer.json) == (400, refusal)
    assert sum(len(engine.requests) for engine in rig.engines) == 50
    assert rig.gateways[0].healthy_endpoints("pool") == 2


async def test_a_429_tries_another_endpoint_and_then_passes_through(rig):
    await rig.start(engines=2)
    home, other, question = await home_and_other(rig)
    home.refusal = (429, {"message": "queue is full"})
    assert (await rig.chat(question)).endpoint == other.url
    other.refusal = home.refusal
    for _ in range(5):
        answer = await rig.chat(question)
        assert (answer.status, answer.message) == (429, "queue is full")
        assert answer.headers["retry-after"]
    assert rig.gateways[0].healthy_endpoints("pool") == 2


@pytest.mark.parametrize("fault", ["stopped", "drop", "500", "empty stream"])
async def test_another_endpoint_serves_what_failed_before_its_first_byte(rig, fault):
    await rig.start(engines=2)
    home, other, question = await home_and_other(rig)
    home.fault = fault
    if fault == "stopped":
        await home.stop()
    home.refusal = (500, {"error": "oops"}) if fault == "500" else None
    home.script = iter(()) if fault == "empty stream" else None
    answer = await rig.chat(question, stream=True)
    assert (answer.status, answer.endpoint, answer.events[-1]) == (200, other.url, "[DONE]")


@pytest.mark.parametrize("script", [None, [b'data: {"choices": []}\n\ndata: {"cho']])
async def test_a_stream_that_breaks_ends_with_an_error_event_and_no_retry(rig, script):
    await rig.start(engines=2, fault="die", script=script)
    first, last = (await rig.post(STREAM)).events
    assert "choices" in first
    assert last["error"]["code"] == "engine_failed"
    assert sum(len(engine.requests) for engine in rig.engines) == 1
    assert (await rig.usage(1))[0].status == 502


@pytest.mark.parametrize("ending", [[], [b'data: {"err', b'or": {"code": 500}}\n\n']])
async def test_a_stream_that_fails_after_only_keep_alives_is_tried_elsewhere(rig, ending):
    await rig.start(engines=2, token_seconds=0.01)
    home, other, question = await home_and_other(rig)
    home.script = [b": ping\n\n", *ending]
    answer = await rig.chat(question, stream=True)
    assert (answer.endpoint, answer.events[-1]) == (other.url, "[DONE]")


async def test_a_request_that_crashes_engines_reaches_two_at_most(rig):
    await rig.start(engines=4, fault="drop")
    assert (await rig.chat()).status == 502
    assert sorted(len(engine.requests) for engine in rig.engines) == [0, 0, 1, 1]


@pytest.mark.parametrize("status", [503, 404])
async def test_the_last_try_goes_to_the_fallback(rig, status):
    await rig.start(engines=3, refusal=(status, {"message": "Not here."}))
    spare = await rig.add_engine()
    await rig.publish(
        destinations=(*rig.catalog.destinations, Destination(name="b", endpoints=(spare.url,))),
        rules=(*rig.catalog.rules, Rule(id=2, model_alias="chat", destination="b", priority=1)),
    )
    assert (await rig.chat()).endpoint == spare.url
    assert sum(len(engine.requests) for engine in rig.engines) == 3


@pytest.mark.parametrize("listed", ["adapter", "adapter:latest"])
async def test_only_the_endpoints_that_list_a_model_get_it(rig, listed):
    with_adapter = await rig.add_engine(model=listed)
    await rig.start(model="base")
    await rig.publish(rules=(Rule(id=1, model_alias="*", destination="pool"),))
    answers = [await rig.chat(user(f"{n}?"), model="adapter") for n in range(10)]
    assert {answer.endpoint for answer in answers} == {with_adapter.url}
    scores = (await rig.served(answers[0])).considered
    assert sorted(each.standing for each in scores) == ["chosen", "skipped"]
    await with_adapter.stop()
    assert (await rig.chat(model="adapter")).status == 503


async def test_a_running_stream_outlives_its_endpoint_and_its_key(rig):
    engine = await rig.start(fault="stall")
    async with rig.open(STREAM) as response:
        await rig.publish(destinations=(Destination(name="pool"),))
        assert (await rig.chat()).status == 503
        await rig.publish(keys=())
        assert (await rig.chat()).status == 401
        await rig.state.endpoints.retire()
        engine.resume.set()
        assert (await response.read()).endswith(b"[DONE]\n\n")


async def test_draining_and_restarting_engines_in_turn_fails_no_request(rig):
    await rig.start(engines=3, token_seconds=0.002)
    statuses, running = [], True

    async def client(number):
        while running:
            answer = await rig.chat(user(prose(number, 600)), stream=True)
            statuses.append((answer.status, answer.events[-1]))

    clients = asyncio.gather(*map(client, range(6)))
    for engine in rig.engines:
        await rig.publish(draining=(engine.url,))
        await eventually(lambda engine=engine: rig.status_of(engine).in_flight == 0)
        await engine.stop()
        await engine.start()
    running = False
    await clients
    assert set(statuses) == {(200, "[DONE]")}


@pytest.mark.parametrize("reply", [b'{"choices": [{"mess', b"Bad gateway [proxy]", b" "])
async def test_a_200_that_is_not_whole_json_is_the_engines_failure(rig, reply):
    await rig.start(verbatim=reply)
    answer = await rig.chat()
    assert (answer.status, "is not JSON" in answer.message) == (502, True)
