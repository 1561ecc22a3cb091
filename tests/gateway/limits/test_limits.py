"""A key's limits hold across gateways, and uploads cannot fill one."""

import asyncio
import threading
import time

import pytest

from bus.cache import Load
from gateway.errors import ApiError
from gateway.limits import admission, uploads
from gateway.limits.admission import Admission
from gateway.limits.in_flight import PEER_SECONDS, InFlight
from gateway.limits.rate_limits import Window
from tests.gateway.rig import dev_key, prose
from tests.messages import user
from tests.parts import eventually

STREAM = {"model": "chat", "messages": [user("Hello")], "stream": True}


async def heard_by_all(rig, requests):
    def heard(gateway):
        index, url = gateway.state.index, rig.engines[0].url
        return index.recent([url])[0] == [requests] and gateway.state.in_flight.of(url) == (0, 0)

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


async def test_requests_at_once_reserve_their_tokens_across_gateways_until_they_end(rig):
    engine = await rig.start(gateways=2, fault="hang")
    await rig.publish(keys=(dev_key(tpm=2000),))
    burst = [asyncio.create_task(rig.chat(user(prose(n, 3000)))) for n in range(30)]
    await eventually(lambda: sum(each.done() for each in burst) == 28)
    await eventually(lambda: rig.gateways[1].state.in_flight.of(engine.url)[0] == 2)
    refused = await rig.chat(user(prose("elsewhere", 3000)), via=1)
    assert (refused.status, "running requests hold" in refused.message) == (429, True)
    engine.resume.set()
    assert sorted(each.status for each in await asyncio.gather(*burst)) == [200] * 2 + [429] * 28
    # A lone request passes while any allowance remains, however large it is.
    assert [(await rig.chat(user(prose(n, 40_000)), via=1)).status for n in "ab"] == [200, 429]


async def test_cached_input_and_a_short_reply_reserve_little(rig):
    engine = await rig.start()
    await rig.publish(keys=(dev_key(tpm=2000),))
    document = user(prose("document", 6000))
    await rig.chat(document)
    engine.fault = "hang"
    burst = asyncio.gather(*(rig.chat(document, user(str(n)), max_tokens=8) for n in range(10)))
    await eventually(lambda: engine.active == 10)
    engine.resume.set()
    assert {each.status for each in await burst} == {200}


async def test_a_limit_goes_by_elapsed_time_when_the_clock_is_set_back(monkeypatch):
    in_flight, key = InFlight("here"), dev_key(rpm=2)
    peer = InFlight("there")
    for each in (in_flight, peer):
        Admission(each, key).admit()
    load, wall, elapsed = peer.to_load(), time.time(), time.monotonic()
    monkeypatch.setattr(time, "time", lambda: wall - 3600)
    in_flight.merge_peer(load, elapsed)
    with pytest.raises(ApiError, match="2 requests a minute"):
        Admission(in_flight, key).admit()
    monkeypatch.setattr(admission, "monotonic", lambda: elapsed + 61)
    in_flight.merge_peer(load, elapsed + 61, replayed=True)  # it is an hour ahead of the clock
    for _ in range(2):
        Admission(in_flight, key).admit()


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
    await in_flight.wait_for_peer_update(key, 0)
    in_flight.admit(key, 0)
    assert in_flight.to_load().running == {key.id: 1}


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


@pytest.mark.parametrize(
    ("limit", "status"),
    [({"expires_at": 1}, 401), ({"rpm": 1}, 429), ({"tpm": 1}, 429), ({"max_concurrent": 1}, 429)],
)
async def test_the_key_and_its_limits_are_checked_before_the_body_is_read(rig, limit, status):
    await rig.start(fault="stall")
    await rig.publish(keys=(dev_key(**limit),))
    async with rig.open({**STREAM, "stream": "max_concurrent" in limit}):
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.url.rpartition(":")[2])
        writer.write(
            b"POST /v1/responses HTTP/1.1\r\nX-Api-Key: key\r\nContent-Length: 99\r\n\r\n{"
        )
        assert b" %d " % status in await reader.readline()
        writer.close()


async def test_a_refused_request_counts_only_if_it_was_costly_to_parse(rig):
    await rig.start()
    await rig.publish(keys=(dev_key(rpm=1),))
    bodies = [b"{", b"{", b"{" + b" " * (2 << 20), b"{"]
    assert [(await rig.post(body)).status for body in bodies] == [400, 400, 400, 429]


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
