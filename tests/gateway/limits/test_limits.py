"""A key's limits hold across gateways, and uploads cannot fill one."""

import asyncio
import threading

import pytest

from bus.cache import Load
from gateway.errors import ApiError
from gateway.limits import uploads
from gateway.limits.in_flight import PEER_SECONDS, InFlight
from gateway.limits.rate_limits import Window
from tests.gateway.rig import dev_key, prose
from tests.messages import user
from tests.parts import eventually

STREAM = {"model": "chat", "messages": [user("Hello")], "stream": True}


async def heard_by_all(rig, requests):
    def heard(gateway):
        index, url = gateway.state.index, rig.engines[0].url
        return index.recent([url]) == [requests] and gateway.state.in_flight.of(url) == (0, 0)

    await eventually(lambda: all(map(heard, rig.gateways)))


async def test_requests_a_minute_are_counted_across_gateways_old_and_new(rig):
    await rig.start(gateways=2)
    await rig.publish(keys=(dev_key(rpm=4), dev_key("free", 2)))
    assert [(await rig.chat(via=n % 2)).status for n in range(4)] == [200] * 4
    await rig.add_gateway()
    await heard_by_all(rig, 4)
    for via in range(3):
        answer = await rig.chat(via=via)
        assert (answer.status, "4 requests a minute" in answer.message) == (429, True)
        assert 0 < int(answer.headers["retry-after"]) <= 60
    assert (await rig.chat(key="free")).status == 200


async def test_tokens_a_minute_count_uncached_input_and_output(rig):
    await rig.start()
    await rig.publish(keys=(dev_key(tpm=1500),))
    first, second = user(prose("first", 4000)), user(prose("second", 4000))
    statuses = [(await rig.chat(each)).status for each in [first] * 5 + [second] * 2]
    assert statuses == [200] * 6 + [429]


async def test_concurrency_is_counted_across_gateways(rig):
    engine = await rig.start(gateways=2, fault="stall")
    await rig.publish(keys=(dev_key(max_concurrent=1),))
    async with rig.open(STREAM) as running:
        await eventually(lambda: rig.gateways[1].state.in_flight.of(engine.url)[0])
        assert [(await rig.chat(via=via)).status for via in (0, 1)] == [429, 429]
        engine.resume.set()
        await running.read()
    assert [(await rig.chat()).status for _ in range(5)] == [200] * 5


async def test_a_request_that_has_just_ended_elsewhere_does_not_cost_its_client_a_429():
    in_flight, key = InFlight("here"), dev_key(max_concurrent=1)

    def merge_peer(running):
        in_flight.merge_peer(
            Load(gateway="there", endpoints={}, running=running, spent={}, at=0), 0
        )

    merge_peer({key.id: 1})
    asyncio.get_running_loop().call_soon(merge_peer, {})
    await in_flight.wait_for_peer_update(key)
    in_flight.admit(key, 0)
    assert in_flight.to_load(0).running == {key.id: 1}


def test_a_window_frees_what_is_a_minute_old():
    window = Window()
    for at in (100.0, 130.0):
        window.add(1, at)
    assert [window.wait(2, now) for now in (131, 159.5, 160)] == [29, 1, 0]


def test_a_dead_gateways_load_is_forgotten():
    in_flight = InFlight("here")
    in_flight.merge_peer(
        Load(gateway="there", endpoints={"e": (2, 9)}, running={}, spent={}, at=0), 0
    )
    assert in_flight.of("e") == (2, 9)
    in_flight.expire(PEER_SECONDS)
    assert in_flight.of("e") == (0, 0)


async def test_the_key_is_checked_before_the_body_is_read(rig):
    await rig.start()
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.url.rpartition(":")[2])
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n{")
    assert b" 401 " in await reader.readline()
    writer.close()


async def test_slow_uploads_are_bounded_in_time_and_in_sum(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 8 << 20)
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0)
    reader = uploads.Uploads()

    async def upload(key):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b" " * (1 << 20), "more_body": True})
        try:
            await reader.read(messages.get, {}, key)
        except ApiError as error:
            return error.status

    for _ in range(2):  # the second time shows that the room was given back
        statuses = asyncio.gather(*map(upload, [1] * 6 + [2] * 4 + [3]))
        await asyncio.sleep(0)
        reader.expire()
        assert await statuses == [408] * 4 + [429] * 2 + [408] * 4 + [429]


async def test_large_bodies_are_parsed_off_the_loop_and_count_while_they_wait(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 8 << 20)
    reader, body, go_on = uploads.Uploads(), b" " * (3 << 20), threading.Event()
    first = asyncio.create_task(reader.parse_in_thread(lambda _: go_on.wait(10), body, 1))
    await asyncio.sleep(0)
    with pytest.raises(ApiError, match="Too many large bodies"):
        await reader.parse_in_thread(len, body, 1)
    go_on.set()
    assert await first
    assert await reader.parse_in_thread(len, body, 1) == len(body)
