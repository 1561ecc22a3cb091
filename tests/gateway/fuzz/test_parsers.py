"""Damaged requests, replies and traces get an answer or a refusal: never a 500, never a hang.

The `rig` fixture also fails a test in which the gateway logs an error, as background work may.
"""

import asyncio
import contextlib
import gzip
import io
import json
import re
from collections import Counter

import pytest

from gateway.apis import APIS
from gateway.simulator import Setup, TraceError, read_trace, simulate
from gateway.upstream.sse import EventReader
from tests.gateway.fuzz.mutations import PATIENCE_SECONDS, damaged, in_pieces, mangled, rounds
from tests.gateway.fuzz.samples import CHAT, CHUNKS, REPLY, REQUESTS
from tests.gateway.simulator.traces import line

DONE = b"data: [DONE]\n\n"
GENERATING = ["chat/completions", "messages", "responses"]


def events(chunks):
    return b"".join(b"data: %b\n\n" % chunk for chunk in chunks) + DONE


async def answer_to(rig, body, path, **options):
    async with asyncio.timeout(PATIENCE_SECONDS):
        return await rig.post(body, path, **options)


@pytest.mark.parametrize("path", APIS)
async def test_request_bodies(rig, path):
    await rig.start(owned_by="ace", verbatim=json.dumps(REPLY).encode())
    statuses = Counter()
    for sample in REQUESTS[path]:
        assert (await rig.post(sample, path)).status == 200
    for rng in rounds(150):
        body, headers = damaged(rng, rng.choice(REQUESTS[path])), {}
        if rng.random() < 0.05:
            body, headers = mangled(rng, gzip.compress(body, mtime=0)), {"Content-Encoding": "gzip"}
        answer = await answer_to(rig, body, path, headers=headers)
        assert answer.status == 200 or (answer.status in (400, 404) and answer.message), body
        statuses[answer.status] += 1
    assert statuses[200] > 10 < statuses[400]
    assert not rig.state.in_flight.busy


@pytest.mark.parametrize("path", GENERATING)
async def test_an_engines_replies_and_streams(rig, path):
    engine = await rig.start()
    for rng in rounds(150):
        stream = rng.random() < 0.7
        chunks = [damaged(rng, c) if rng.random() < 0.3 else json.dumps(c).encode() for c in CHUNKS]
        engine.verbatim = events(chunks) if stream else damaged(rng, REPLY)
        if rng.random() < 0.3:
            engine.verbatim = mangled(rng, engine.verbatim)
        answer = await answer_to(rig, {**REQUESTS[path][0], "stream": stream}, path)
        assert answer.status in (200, 502), engine.verbatim
        assert not (stream and answer.status == 200) or answer.body.endswith(b"\n\n")
    assert not rig.state.in_flight.busy


def test_events_do_not_depend_on_where_a_stream_is_cut():
    def read(pieces):
        reader = EventReader(shows_usage=True)
        shown = b"".join(reader.feed(piece) for piece in pieces if piece) + reader.flush()
        return [event.strip(b"\n") for event in shown.split(b"\n\n") if event.strip(b"\n")]

    good = events(json.dumps(chunk).encode() for chunk in CHUNKS)
    for rng in rounds(1000):
        stream = mangled(rng, good).replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        assert read(in_pieces(rng, stream)) == read([stream]), stream


async def test_http_framing(rig):
    await rig.start(verbatim=json.dumps(REPLY).encode())
    body = json.dumps({"model": "chat", "messages": CHAT["messages"][-1:]}).encode()
    post = b"POST /v1/chat/completions?a=%41 HTTP/1.1\r\nAuthorization: Bearer key\r\n"
    sized = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    good = [
        post + b"traceparent: 00-%b-%b-01\r\n" % (b"a" * 32, b"b" * 16) + sized,
        post + b"Expect: 100-continue\r\nUser-Agent: a\r\n" + sized,
        post + b"Connection: Upgrade\r\nUpgrade: h2c\r\n" + sized,
        post
        + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nA: b\r\n\r\n" % (len(body), body),
        b"GET /v1/models/ch%61t HTTP/1.0\r\nx-api-key: key\r\n\r\n",
        b"DELETE /v1/sessions/%C3%A9 HTTP/1.1\r\nx-api-key: key\r\n\r\n",
        b"HEAD /metrics HTTP/1.1\r\nAuthorization: Bearer ace-grant.AA==\r\n\r\n",
    ]
    statuses = Counter()
    for rng in rounds(300):
        data = mangled(rng, b"".join(rng.choices(good, k=rng.randint(1, 2))))
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.url.rpartition(":")[2])
        with contextlib.closing(writer), contextlib.suppress(OSError):
            for piece in in_pieces(rng, data):
                writer.write(piece)
                await asyncio.sleep(0.001)
            reading = asyncio.create_task(reader.read())
            await asyncio.wait([reading], timeout=0.005)
            if not reading.done():
                writer.write_eof()  # a part of a request may rightly wait for its rest
            assert (await asyncio.wait([reading], timeout=PATIENCE_SECONDS))[0], data
            statuses.update(map(int, re.findall(rb"HTTP/1.1 (\d{3}) ", reading.result())))
        assert 500 not in statuses, data
    assert statuses[200] > 10 < statuses[400]
    assert (await rig.chat()).status == 200


def test_traces():
    outcomes = Counter()
    for rng in rounds(400):
        lines = [line([0, 1, number], at=number) for number in range(2, 5)]
        saved = [damaged(rng, e) if rng.random() < 0.4 else json.dumps(e).encode() for e in lines]
        data = b"\n".join(saved)
        if rng.random() < 0.2:
            data = rng.choice(
                [gzip.compress(data, mtime=0), data.decode("latin-1").encode("utf-16")]
            )
            data = mangled(rng, data)
        try:
            trace = read_trace(io.BytesIO(data))
        except TraceError:
            outcomes["refused"] += 1
        else:
            outcome = simulate(trace, Setup(4096, engines=rng.randint(1, 2)))
            assert 0 <= outcome.total.hit_rate <= 1, data
            outcomes["replayed"] += 1
    assert outcomes["refused"] > 10 < outcomes["replayed"]
