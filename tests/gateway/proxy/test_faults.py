"""Engines refuse, die and hang, and clients hang up."""

import asyncio
import time

import pytest

from bus.catalog import Destination
from gateway.endpoints import probes
from tests.gateway.rig import dev_key, prose
from tests.messages import user
from tests.parts import eventually

STREAM = {"model": "chat", "messages": [user("Hello")], "stream": True}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(probes, "UP_INTERVAL", 0.05)
    monkeypatch.setattr(probes, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(probes, "TOKEN_SECONDS", 0.5)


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


async def test_a_request_that_crashes_engines_reaches_two_at_most(rig):
    await rig.start(engines=4, fault="drop")
    assert (await rig.chat()).status == 502
    assert sorted(len(engine.requests) for engine in rig.engines) == [0, 0, 1, 1]


async def test_failures_open_the_breaker_until_the_engine_generates_again(rig):
    engine = await rig.start(refusal=(500, {"error": {"message": "CUDA error"}}))
    assert [(await rig.chat()).status for _ in range(3)] == [500] * 3
    assert "answered 500" in rig.status_of(engine).detail
    engine.refusal = None
    await eventually(lambda: rig.status_of(engine).healthy)
    assert engine.requests[-1].body["max_tokens"] == 1


async def test_a_hung_engine_is_found_taken_out_and_let_back_in(rig, impatient):
    await rig.start(engines=2)
    home, other, question = await home_and_other(rig)
    home.fault = "hang"
    assert (await rig.chat(question)).endpoint == other.url
    assert "generates nothing" in rig.status_of(home).detail
    assert {(await rig.chat(user(f"{n}?"))).endpoint for n in range(10)} == {other.url}

    home.fault = None
    await eventually(lambda: rig.status_of(home).healthy)
    assert home.url in {(await rig.chat(user(f"{n}!"))).endpoint for n in range(20)}
    assert not rig.state.in_flight.busy


async def test_a_gateway_without_traffic_hears_of_a_hung_engine_and_of_its_recovery(rig, impatient):
    await rig.start(engines=2, gateways=2)
    home, _, question = await home_and_other(rig)
    home.fault = "hang"
    await rig.chat(question)
    await eventually(lambda: rig.gateways[1].healthy_endpoints("pool") == 1)
    home.fault = None
    await eventually(lambda: [each.healthy_endpoints("pool") for each in rig.gateways] == [2, 2])


async def test_a_prefill_that_outlasts_every_probe_is_still_served(rig, impatient):
    await rig.start(engines=2, fault="hang")
    request = asyncio.create_task(rig.chat())
    await eventually(lambda: rig.gateways[0].healthy_endpoints("pool") == 0)
    first = min(rig.engines, key=lambda engine: -len(engine.requests))
    first.fault = None
    first.resume.set()
    assert (await request).endpoint == first.url
    await eventually(lambda: not rig.state.in_flight.busy)


async def test_requests_to_a_lone_hung_engine_end_and_it_may_come_back(rig, impatient, monkeypatch):
    engine = await rig.start(fault="hang")
    monkeypatch.setattr(probes, "HUNG_SECONDS", 0.0)
    first = asyncio.create_task(rig.chat())
    await eventually(lambda: not rig.status_of(engine).healthy)
    probed = len(engine.requests)
    await eventually(lambda: len(engine.requests) > probed + 1)
    assert not first.done()  # it may be what keeps the engine busy

    monkeypatch.setattr(probes, "MAYBE_BUSY_SECONDS", 0.0)
    assert (await first).status == 504
    monkeypatch.setattr(probes, "MAYBE_BUSY_SECONDS", 3600.0)
    later = await rig.chat()
    assert (later.status, "generates nothing" in later.message) == (504, True)

    engine.fault = None
    await eventually(lambda: rig.status_of(engine).healthy)
    assert (await rig.chat()).status == 200


async def test_three_minutes_of_prefill_are_borne_but_not_an_hour(rig):
    engine = await rig.start(fault="hang")

    async def after(seconds):
        engine.resume.clear()
        request = asyncio.create_task(rig.chat())
        await eventually(lambda: engine.active)
        (waiting,) = next(iter(rig.state.endpoints)).running
        waiting.check_timeouts(time.time() + seconds, endpoint_stalled=False)
        engine.resume.set()
        return await request

    assert (await after(180)).status == 200
    assert "nothing moved for 3600 s" in (await after(3601)).message


async def test_an_endpoint_that_works_is_never_asked_for_a_token(rig, monkeypatch):
    monkeypatch.setattr(probes, "UP_INTERVAL", 0.01)
    engine = await rig.start()
    await rig.chat()
    engine.pages["/health"] = (503, "loading")
    await eventually(lambda: not rig.status_of(engine).healthy)
    del engine.pages["/health"]
    await eventually(lambda: rig.status_of(engine).healthy)
    assert len(engine.requests) == 1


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
