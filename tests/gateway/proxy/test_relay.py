"""What a client sends reaches the engine as it was, and the engine's reply the client."""

import asyncio
import gzip
import json

import openai
import pytest

from bus.catalog import Destination, Rule
from tests.messages import user
from tests.parts import eventually

HELLO = {"model": "chat", "messages": [user("Hello")]}
STREAM = {**HELLO, "stream": True}
USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 4}}


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields, ensure_ascii=False).encode()


async def test_the_openai_client_is_served_on_every_route(rig):
    engine = await rig.start(max_model_len=4096)
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="key") as client:
        chat = await client.chat.completions.create(**HELLO)
        chunks = [chunk async for chunk in await client.chat.completions.create(**STREAM)]
        text = await client.completions.create(model="chat", prompt=[1, 2, 3])
        vectors = await client.embeddings.create(model="chat", input="a", encoding_format="float")
        models = [(model.id, model.max_model_len) async for model in client.models.list()]
        card = await client.models.retrieve("chat")
    assert chat.choices[0].message.content == text.choices[0].text == engine.reply
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == engine.reply
    assert vectors.data[0].embedding == [0.5, 0.25]
    assert (models, card.id) == ([("chat", 4096)], "chat")

    question = {"model": "chat", "query": "a", "documents": ["b"]}
    assert (await rig.post(question, "rerank")).json["results"][0]["index"] == 0
    assert engine.requests[-1].body.items() >= question.items()


async def test_unknown_fields_and_the_order_of_keys_pass_unchanged(rig):
    reply = {"z": 1, "novel": {"b": [1.5], "a": None}, "usage": USAGE}
    engine = await rig.start(respond=lambda body: (200, reply))
    sent = b'{"z":1.10,"model":"chat","tools":[{"b": 1, "a": 2}],"messages":[{"role":"user"}]'
    assert (await rig.post(sent + b"}")).body == json.dumps(reply).encode()
    assert engine.requests[0].raw.startswith(sent)
    assert "authorization" not in engine.requests[0].headers


async def test_bodies_as_clients_really_send_them_are_served(rig):
    engine = await rig.start()
    plain = json.dumps(HELLO).encode()

    async def in_pieces():
        yield plain[:10]
        yield plain[10:]

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    answers = [
        await rig.post(b"\xef\xbb\xbf" + plain),
        await rig.post(gzip.compress(plain), headers={"Content-Encoding": "gzip"}),
        await rig.post(in_pieces()),
        await rig.post(plain, "chat/completions/", headers={"Authorization": "bearer  key "}),
        await rig.chat(user(""), {"role": "assistant", "content": None, "tool_calls": [call]}),
        await rig.chat({"role": "developer", "content": [{"type": "text", "text": "a"}]}),
        await rig.chat(stream=None, stream_options=None, tools=None),
        await rig.chat(user("half \ud83d, whole \U0001f600, literal \\ud83d")),
    ]
    assert [answer.status for answer in answers] == [200] * len(answers)
    mended = engine.requests[-1].body["messages"][0]["content"]
    assert mended == "half \ufffd, whole \U0001f600, literal \\ud83d"


async def test_usage_is_asked_for_but_shown_only_to_a_client_that_asked(rig):
    engine = await rig.start()
    quiet = await rig.post(STREAM)
    asked = await rig.post({**STREAM, "stream_options": {"include_usage": True}})
    assert [request.body["stream_options"] for request in engine.requests] == [
        {"include_usage": True}
    ] * 2
    assert b"prompt_tokens" not in quiet.body
    assert asked.events[-2]["usage"]["completion_tokens"] == 5
    assert quiet.events[-1] == asked.events[-1] == "[DONE]"


async def test_a_stream_cut_anywhere_gives_the_same_events(rig):
    whole = b": ping\n\n" + event(choices=[]) + event(choices=[{"delta": {"content": "é😀"}}])
    whole += event(choices=[], usage=USAGE) + b"data: [DONE]\n\n"
    wire = whole.replace(b"\n", b"\r\n")
    await rig.start(script=[wire[at : at + 1] for at in range(len(wire))])
    assert (await rig.post({**STREAM, "stream_options": {"include_usage": True}})).body == whole
    assert (await rig.usage(1))[0].cached_tokens == 4


@pytest.mark.parametrize("tail", [b"", b"\n", b"\n\n\n", b" \n\n", b"\n\n: bye\n\n"])
async def test_done_ends_a_stream_whatever_follows_it(rig, tail):
    await rig.start(script=[event(choices=[{"delta": {"content": "a"}}]), b"data: [DONE]" + tail])
    assert (await rig.post(STREAM)).events[1:] == ["[DONE]"]


@pytest.mark.parametrize("cut", [b"", b'{"choices": [{"message": {"content": "Hel'])
async def test_a_reply_that_only_a_closed_connection_ends_is_sent_again_if_cut(rig, cut):
    replies = [cut, b'{"choices": []}\n']

    async def answer(reader, writer):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
            await reader.readuntil(b"Hello")
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + replies.pop(0))
        else:
            writer.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        await rig.start(engines=0)
        url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await rig.publish(destinations=(Destination(name="pool", endpoints=(url,)),))
        assert (await rig.chat()).json == {"choices": []}


async def test_llamacpps_count_of_reuse_is_put_where_clients_look(rig):
    counts = {"usage": {"prompt_tokens": 9}, "timings": {"cache_n": 7}}
    engine = await rig.start(owned_by="llamacpp", respond=lambda body: (200, counts))
    assert (await rig.chat()).cached == 7
    engine.respond, engine.script = None, [event(choices=[], **counts), b"data: [DONE]\n\n"]
    answer = await rig.post({**STREAM, "stream_options": {"include_usage": True}})
    assert answer.events[0]["usage"]["prompt_tokens_details"] == {"cached_tokens": 7}


async def test_a_thousand_streams_are_open_at_once(rig):
    engine = await rig.start(fault="stall")
    streams = []
    for opened in range(100, 1001, 100):  # in waves, since all three sides share one loop
        streams += [asyncio.create_task(rig.post(STREAM)) for _ in range(100)]
        await eventually(lambda opened=opened: engine.active >= opened)
    engine.resume.set()
    assert all(answer.events[-1] == "[DONE]" for answer in await asyncio.gather(*streams))


async def test_a_stalled_reader_stalls_the_engine_instead_of_filling_memory(rig):
    chunk, written = event(choices=[{"delta": {"content": "x" * 100_000}}]), []

    def endless():
        while True:
            written.append(len(chunk))
            yield chunk

    await rig.start(script=endless())
    async with rig.open(STREAM):
        seen = []
        await eventually(lambda: seen.append(len(written)) or seen[-10:].count(seen[-1]) == 10)
        assert sum(written) < 40 << 20  # what the sockets between them hold


async def test_an_engine_that_speaks_http_1_0_and_has_only_a_chat_route_is_served(rig):
    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"POST /base/v1/chat/completions "):
            await reader.readuntil(b"Hello")
            writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"choices": []}')
        else:
            writer.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        await rig.start(engines=0)
        typed = f" 127.0.0.1:{server.sockets[0].getsockname()[1]}/base/v1/ "
        await rig.publish(destinations=(Destination(name="pool", endpoints=(typed,)),))
        assert [(await rig.chat()).json for _ in range(2)] == [{"choices": []}] * 2
        assert rig.gateways[0].healthy_endpoints("pool") == 1


async def test_the_upstream_model_and_api_key_are_the_destinations(rig):
    engine = await rig.start(destination={"encrypted_api_key": rig.secret.encrypt("sk-up\n")})
    rule = Rule(id=1, model_alias="chat", destination="pool", upstream_model="org/real")
    await rig.publish(rules=(rule,))
    answer = await rig.chat()
    request = engine.requests[0]
    assert (request.body["model"], request.headers["authorization"]) == ("org/real", "Bearer sk-up")
    assert request.headers["x-request-id"] == answer.headers["x-request-id"]

    for status, shown in [(401, 502), (400, 400)]:
        engine.refusal = (status, {"error": {"message": "Bad key sk-up"}})
        answer = await rig.chat()
        assert (answer.status, b"sk-up" in answer.body) == (shown, False)
