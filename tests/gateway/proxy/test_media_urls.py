"""An engine is asked to fetch only what its destination allows. The mock fetches nothing."""

import socket

import pytest

from bus.catalog import Destination, Rule
from tests.gateway.rig import prose
from tests.messages import assistant, user

DATA = "data:image/png;base64,aGk="
PUBLIC = "https://public.test/cat.png"
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Answers for the `.test` names, so that no look-up leaves this machine."""
    known, real = {"public.test": "1.2.3.4", "inside.test": "127.0.0.1"}, socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        if host in known:
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known[host], 0))]
        if host != "127.0.0.1":
            raise socket.gaierror
        return real(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def requests_with(url):
    parts = [
        image(url),
        {"type": "image_url", "image_url": url},
        {"type": "image", "image": {"data": url}},
        {"type": "image", "url": url},
        {"type": "video_url", "video_url": {"url": url}},
        {"type": "input_video", "input_video": {"data": url}},
        {"type": "input_audio", "input_audio": {"url": url}},
        {"type": "file", "file": {"file_url": url}},
        {"type": "text", "text": "Hi", "uuid": "1", "audio_url": url},
    ]
    yield from (("chat/completions", {"messages": [user([part])]}) for part in parts)
    yield "chat/completions", {"messages": [user([image(url)]), assistant("A cat."), user("Hm")]}
    block = {"type": "image", "source": {"type": "url", "url": url}}
    yield "messages", {"messages": [user([block])], "max_tokens": 9}
    yield "responses", {"input": [user([{"type": "input_image", "image_url": url}])]}
    yield "embeddings", {"input": [{"text": "Hi", "image": url}]}
    yield "embeddings", {"messages": [user([image(url)])]}
    yield "rerank", {"query": "Hi", "documents": {"content": [image(url)]}}


async def test_by_default_every_kind_of_part_in_every_api_must_hold_its_data(rig):
    engine = await rig.start()
    for url, status in [(f"{engine.url}/cat.png", 400), (DATA, 200)]:
        for path, body in requests_with(url):
            answer = await rig.post({"model": "chat", **body}, path)
            assert answer.status == status, body
            assert status == 200 or ("`data:`" in answer.message and not engine.requests)
    audio = {"type": "input_audio", "input_audio": {"data": "/9j/aGk=", "format": "wav"}}
    quoting = {"type": "text", "text": PUBLIC, "citations": [{"url": PUBLIC}]}
    assert (await rig.chat(user([audio, quoting]))).status == 200


@pytest.mark.parametrize("setting", ["none", "public", "any"])
async def test_each_setting_allows_its_own_urls_and_no_local_path(rig, setting, tmp_path):
    engine = await rig.start(destination={"media_urls": setting})
    port = engine.port
    public = [PUBLIC, "HTTPS://public.test:8443?x", "https://unknown.test/cat.png"]
    private = [engine.url, "http://public.test/cat.png", f"https://inside.test:{port}/"]
    private += [f"https://{host}:{port}/" for host in ("localhost", "0x7f.1", "[::ffff:7f00:1]")]
    never = [str(tmp_path), tmp_path.as_uri(), "cat.png", f" {PUBLIC}", "ftp://public.test/"]
    never += [f"https://public.test{trick}@127.0.0.1:{port}/" for trick in ("", "\\")]
    urls = public + private + never
    passed = [url for url in urls if (await rig.chat(user([image(url)]))).status == 200]
    assert passed == {"none": [], "public": public, "any": public + private}[setting]


async def test_a_url_is_found_on_every_turn_of_a_long_history(rig):
    await rig.start()
    history = [user([image(PUBLIC)]), *(user(prose(n, 20_000)) for n in range(3))]
    assert [(await rig.chat(*history)).status for _ in range(2)] == [400, 400]


async def test_a_request_goes_to_the_destination_that_may_fetch_its_url(rig):
    await rig.start()
    other = await rig.add_engine()
    fetching = Destination(name="fetching", endpoints=(other.url,), media_urls="public")
    fallback = Rule(id=2, model_alias="chat", destination="fetching", priority=1)
    await rig.publish(
        destinations=(*rig.catalog.destinations, fetching), rules=(*rig.catalog.rules, fallback)
    )
    assert (await rig.chat(user([image(PUBLIC)]))).endpoint == other.url


async def test_a_url_that_a_tool_returned_becomes_a_note(rig):
    engine = await rig.start()
    result = {"role": "tool", "tool_call_id": "1", "content": [image(engine.url), image(DATA)]}
    assert (
        await rig.chat(user("Look"), {**assistant(""), "tool_calls": [CALL]}, result)
    ).status == 200
    note, kept = engine.requests[0].body["messages"][-1]["content"]
    assert (note["type"], kept) == ("text", image(DATA))

    output = [{"type": "input_image", "image_url": engine.url}]
    items = [
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    assert (await rig.post({"model": "chat", "input": items}, "responses")).status == 200
    assert engine.url.encode() not in engine.requests[-1].raw
