"""Requests that wait in a gateway."""

import asyncio

import pytest

from bus.catalog import Destination, Rule
from gateway.endpoints.health import State
from gateway.proxy import attempt
from gateway.waiting import queued_bytes, queues
from tests.gateway.rig import dev_key, prose
from tests.messages import user
from tests.parts import eventually

HELLO = {"model": "chat", "messages": [user("Hello")], "max_tokens": 8}


async def busy(rig, gateways=1, **destination):
    """An engine whose one place is taken until `engine.resume` is set, and the request in it."""
    destination = {"max_in_flight": 1, **destination}
    engine = await rig.start(gateways=gateways, destination=destination, fault="hang")
    await rig.publish(keys=(dev_key(), dev_key("other", 2)))
    running = asyncio.create_task(rig.chat(user("first")))
    await eventually(lambda: all(load(rig, via).running for via in range(gateways)))
    return engine, running


def load(rig, via=0):
    return rig.gateways[via].state.heartbeat().endpoints[0].load


async def queued(rig, text, via=0, **options):
    """A request, once every gateway knows that it waits."""
    before = load(rig).waiting
    request = asyncio.create_task(rig.chat(user(text), via=via, **options))
    await eventually(lambda: all(load(rig, n).waiting > before for n in range(len(rig.gateways))))
    return request


def texts(engine):
    return [each.body["messages"][0]["content"] for each in engine.requests]


@pytest.mark.parametrize("via", [0, 1])
async def test_another_key_gets_the_next_place_in_whichever_gateway_it_waits(rig, via):
    engine, running = await busy(rig, gateways=2)
    at_once = []
    engine.respond = lambda body: at_once.append(engine.active)
    flood = [await queued(rig, f"flood {number}", via=number % 2) for number in range(6)]
    other = await queued(rig, "other", via=via, key="other")
    assert [each.state.heartbeat().endpoints[0].queued for each in rig.gateways] == [
        4 - via,
        3 + via,
    ]
    engine.resume.set()
    answers = await asyncio.gather(running, other, *flood)
    assert {each.status for each in answers} == {200}
    assert texts(engine) == ["first", "other", *(f"flood {number}" for number in range(6))]
    assert max(at_once) == 1
    await eventually(lambda: load(rig, 0) == load(rig, 1) and not load(rig).running)


async def test_the_wait_is_recorded_and_shown(rig):
    engine, running = await busy(rig)
    waiting = await queued(rig, "second")
    [status] = rig.state.heartbeat().queues
    assert (status.destination, status.waiting) == ("pool", {"normal": 1})
    await asyncio.sleep(0.1)
    engine.resume.set()
    await asyncio.gather(running, waiting)
    first, second = sorted(await rig.usage(2), key=lambda each: each.at)
    assert first.queue_ms == 0
    assert 100 <= second.queue_ms <= second.ttft_ms


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        ("chat/completions", HELLO | {"stream": True}, "rate_limit_error"),
        ("messages", HELLO, "rate_limit_error"),
        ("responses", {"model": "chat", "input": "Hello"}, "rate_limit_error"),
    ],
)
async def test_with_no_place_in_time_it_is_refused_in_its_apis_form(rig, path, body, kind):
    engine, running = await busy(rig, max_queue_seconds=0.1)
    answer = await rig.post(body, path)
    assert (answer.status, answer.json["error"]["type"]) == (429, kind)
    assert int(answer.headers["retry-after"]) >= 1
    [record] = await rig.usage(1)
    assert (record.error_code, record.destination) == ("queue_timeout", "pool")
    engine.resume.set()
    await running


async def test_with_no_cache_room_in_time_it_is_sent_anyway(rig):
    destination = {"kv_capacity_tokens": 1000, "max_queue_seconds": 0.3}
    engine = await rig.start(destination=destination, fault="hang")
    requests = [asyncio.create_task(rig.chat(user(prose(seed, 4400)))) for seed in "ab"]
    await eventually(lambda: load(rig).waiting == 1)
    await eventually(lambda: engine.active == 2)
    engine.resume.set()
    assert [each.status for each in await asyncio.gather(*requests)] == [200, 200]


async def test_a_hang_up_leaves_every_gateways_queue(rig):
    engine, running = await busy(rig, gateways=2)
    (await queued(rig, "gone", via=1)).cancel()
    await eventually(lambda: not load(rig, 0).waiting and not load(rig, 1).waiting)
    [record] = await rig.usage(1)
    assert (record.status, rig.gateways[1].state.queues.queued_bytes.total) == (499, 0)
    engine.resume.set()
    await running
    assert texts(engine) == ["first"]


async def test_a_key_that_has_filled_its_share_of_the_queue_leaves_room_for_another(
    rig, monkeypatch
):
    monkeypatch.setattr(queued_bytes, "MAX_QUEUED_BYTES", 5 * queued_bytes.OVERHEAD_BYTES)
    engine, running = await busy(rig)
    waiting = [await queued(rig, "one"), await queued(rig, "two")]
    refused = await rig.chat()
    assert (refused.status, refused.json["error"]["code"]) == (429, "queue_full")
    waiting.append(await queued(rig, "three", key="other"))
    engine.resume.set()
    assert {each.status for each in await asyncio.gather(running, *waiting)} == {200}


async def test_a_prompt_over_the_window_is_refused_without_waiting(rig):
    engine = await rig.start(destination={"max_in_flight": 1}, max_model_len=500, fault="stall")
    async with rig.open(HELLO | {"stream": True}):
        answer = await rig.chat(user(prose("long", 4000)))
        assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
        engine.resume.set()


async def with_fallback(rig, **rule):
    fallback = await rig.add_engine()
    await rig.publish(
        destinations=(
            *rig.catalog.destinations,
            Destination(name="spare", endpoints=(fallback.url,)),
        ),
        rules=(
            Rule(id=1, model_alias="chat", destination="pool", **rule),
            Rule(id=2, model_alias="chat", destination="spare", priority=1),
        ),
    )
    return fallback


async def test_any_number_of_prompts_over_the_window_reach_the_fallback_without_waiting(rig):
    engine = await rig.start(destination={"max_in_flight": 1}, max_model_len=500, fault="stall")
    fallback = await with_fallback(rig)
    async with rig.open(HELLO | {"stream": True}), asyncio.timeout(10):
        answers = await asyncio.gather(*(rig.chat(user(prose(n, 4000))) for n in range(12)))
        assert {each.endpoint for each in answers} == {fallback.url}
        engine.resume.set()


async def test_a_degraded_endpoint_keeps_its_limit_for_a_model_that_it_alone_has(rig):
    await rig.add_engine(model="chat", fault="hang")
    engine = await rig.start(destination={"max_in_flight": 1}, model="base")
    running = asyncio.create_task(rig.chat(user("first")))
    await eventually(lambda: engine.active)
    next(iter(rig.state.endpoints)).health.state = State.DEGRADED
    rig.state.update_queues()
    waiting = await queued(rig, "second")
    assert texts(engine) == ["first"]
    engine.resume.set()
    assert [each.status for each in await asyncio.gather(running, waiting)] == [200, 200]


async def test_a_client_that_stops_reading_loses_its_place(rig, monkeypatch):
    monkeypatch.setattr(attempt, "SILENCE_SECONDS", 0.5)
    engine = await rig.start(destination={"max_in_flight": 1}, reply=("x" * 99_999 + " ") * 300)
    async with rig.open(HELLO | {"stream": True}), asyncio.timeout(10):
        engine.reply = "Hello"
        assert (await rig.chat()).status == 200


@pytest.mark.parametrize("seconds", [0, 0.1, 60])
async def test_a_wait_overflows_to_the_next_priority(rig, seconds):
    engine, running = await busy(rig, max_queue_seconds=0.3)
    fallback = await with_fallback(rig, overflow_after_seconds=seconds)
    assert (await rig.chat()).endpoint == fallback.url
    [record] = await rig.usage(1)
    assert record.queue_ms >= 990 * min(seconds, 0.3)
    assert not load(rig).waiting
    engine.resume.set()
    await running


async def test_by_default_only_a_failure_moves_a_waiting_request_to_the_fallback(rig):
    engine, running = await busy(rig)
    fallback = await with_fallback(rig)
    waiting = await queued(rig, "second")
    assert not fallback.requests
    await engine.stop()
    assert (await waiting).endpoint == fallback.url
    await running


async def test_a_waiting_request_follows_the_catalog(rig):
    engine, running = await busy(rig)
    moved, added = await queued(rig, "second"), await rig.add_engine()
    pool = Destination(name="pool", endpoints=(added.url,), max_in_flight=1)
    await rig.publish(destinations=(pool,))
    assert (await moved).endpoint == added.url
    added.fault = "hang"
    blocking = asyncio.create_task(rig.chat())
    await eventually(lambda: added.active)
    stranded = await queued(rig, "third")
    await rig.publish(destinations=(), rules=())
    assert (await stranded).json["error"]["code"] == "no_endpoint"
    engine.resume.set()
    added.resume.set()
    assert [each.status for each in await asyncio.gather(running, blocking)] == [200, 200]


async def test_a_stopping_gateway_tells_those_that_wait_to_try_again(rig, monkeypatch):
    monkeypatch.setattr(queues, "STOP_SECONDS", 0)
    engine, running = await busy(rig)
    waiting = await queued(rig, "second")
    rig.servers[0].should_exit = True
    answer = await waiting
    assert (answer.status, answer.headers["retry-after"]) == (503, "1")
    engine.resume.set()
    assert (await running).status == 200


async def test_the_places_of_a_gateway_that_falls_silent_come_free(rig, monkeypatch):
    monkeypatch.setattr("gateway.waiting.peers.PEER_SECONDS", 1.5)
    engine, running = await busy(rig, gateways=2)
    waiting = await queued(rig, "second", via=1)
    monkeypatch.setattr(rig.state.needs_publish, "set", lambda: None)
    await eventually(lambda: engine.active == 2)
    engine.resume.set()
    await asyncio.gather(running, waiting)


async def test_conversations_take_turns_in_a_cache_that_holds_a_few(rig):
    options = {"capacity_tokens": 7000, "prefill_seconds": 30e-6, "token_seconds": 0.002}
    engine = await rig.start(gateways=2, destination={"kv_capacity_tokens": 7000}, **options)

    async def agent(name):
        messages, answers = [user(prose(name, 8000))], []
        for turn in range(14):
            answers.append(await rig.chat(*messages, via=turn % 2, stream=True))
            messages += [{"role": "assistant", "content": engine.reply}, user(f"Step {turn}.")]
            await asyncio.sleep(0.02)
        return answers

    answers = [each for run in await asyncio.gather(*map(agent, "abcdefghij")) for each in run]
    cached = sum(each.cached_tokens for each in engine.requests)
    # The share varies with timing, from about 50% to 58%.
    assert cached > 0.4 * sum(each.prompt_tokens for each in engine.requests)
    assert any([(await rig.served(each)).paused for each in answers])
