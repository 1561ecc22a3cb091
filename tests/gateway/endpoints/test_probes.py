"""Health through a real gateway, with its waits shortened."""

import asyncio
import json

import pytest

from bus.catalog import Destination, Rule
from gateway.endpoints import canary, health, probes
from gateway.proxy import attempt
from tests.gateway.proxy.test_faults import home_and_other
from tests.messages import user
from tests.parts import eventually

TOO_LARGE = (500, {"error": {"message": "input is too large to process"}})


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("TICK_SECONDS", "UP_INTERVAL", "DOWN_INTERVAL", "METRICS_INTERVAL"):
        monkeypatch.setattr(probes, name, 0.02)
    monkeypatch.setattr(health, "SUSPECT_SECONDS", 0.2)
    monkeypatch.setattr(health, "CANARY_INTERVAL", 0.05)
    monkeypatch.setattr(health, "BUSY_CANARY_INTERVAL", 0.05)
    monkeypatch.setattr(health, "STALL_SECONDS", 0.0)
    monkeypatch.setattr(health, "SLOW_PREFILL_TOKENS_PER_SECOND", 1e9)
    monkeypatch.setattr(canary, "CANARY_SECONDS", 0.3)


def canaries(engine):
    return [each for each in engine.requests if each.headers["x-request-id"] == "ace-probe"]


def from_clients(rig):
    return sum(len(engine.requests) - len(canaries(engine)) for engine in rig.engines)


async def count_tokens(engine, reads):
    """Makes vLLM's counter rise, for this many ticks."""
    for total in range(reads):
        engine.pages = {"/metrics": (200, f'vllm:generation_tokens_total{{engine="0"}} {total}.0')}
        await asyncio.sleep(0.02)


async def test_an_endpoint_that_breaks_every_stream_is_ejected_until_it_stops(rig):
    broken = await rig.add_engine(fault="die")
    await rig.start()
    answers = [await rig.chat(user(f"{n}?"), stream=True) for n in range(40)]
    assert sum(answer.events[-1] != "[DONE]" for answer in answers) == 3
    await eventually(lambda: len(canaries(broken)) >= 2)
    assert rig.status_of(broken).problem == "ejected"
    broken.fault = None
    await eventually(lambda: rig.status_of(broken).healthy)


@pytest.mark.parametrize(
    ("kind", "problem"), [(b"server_error", "ejected"), (b"invalid_request_error", "")]
)
async def test_a_stream_that_ends_with_the_engines_own_fault_is_broken(rig, kind, problem):
    script = [b'data: {"choices": []}\n\n', b'data: {"error": {"type": "%b"}}\n\n' % kind]
    engine = await rig.start(script=script)
    for _ in range(3):
        await rig.chat(stream=True)
    assert rig.status_of(engine).problem == problem


@pytest.mark.parametrize(("status", "problem"), [(500, "ejected"), (401, "unauthorized")])
async def test_failures_that_a_canary_confirms_take_an_endpoint_out(rig, status, problem):
    engine = await rig.start(refusal=(status, {"error": {"message": "No."}}))
    for _ in range(3):
        await rig.chat()
    await eventually(lambda: rig.status_of(engine).problem == problem)
    engine.refusal = None
    await eventually(lambda: rig.status_of(engine).healthy)
    assert engine.requests[-1].body["max_tokens"] == 1


@pytest.mark.parametrize(("refusal", "problem"), [((401, {}), "unauthorized"), (None, "")])
async def test_a_locked_page_raises_a_doubt_about_the_key(rig, refusal, problem):
    engine = await rig.start(pages={"/v1/models": (401, "")}, refusal=refusal)
    await eventually(lambda: canaries(engine) and not engine.active)
    await asyncio.sleep(0.1)
    assert rig.status_of(engine).problem == problem


@pytest.mark.parametrize(
    ("path", "body", "refusal"),
    [
        ("embeddings", {"input": "long"}, TOO_LARGE),
        ("embeddings", {"input": "long"}, (500, {"error": "Something else."})),
        ("embeddings", {"input": "any"}, (501, {"error": "This server has no embeddings."})),
        ("chat/completions", {"messages": [user("Hi")]}, (500, {"error": "It is an encoder."})),
    ],
)
async def test_one_clients_mistakes_take_out_no_endpoint(rig, path, body, refusal):
    def respond(received):
        return None if received.get("input") == "ping" else refusal

    engine = await rig.start(owned_by="llamacpp", respond=respond)
    for _ in range(12):
        assert (await rig.post({"model": "chat", **body}, path)).status != 200
        await asyncio.sleep(0.02)
        assert rig.status_of(engine).healthy


async def test_a_slow_plain_reply_runs_once_and_the_canary_names_its_model(rig):
    listing = json.dumps({"data": [{"id": "huge"}, {"id": "small"}]})
    engine = await rig.start(fault="hang", pages={"/v1/models": (200, listing)})
    spare = await rig.add_engine()
    await rig.publish(
        destinations=(*rig.catalog.destinations, Destination(name="b", endpoints=(spare.url,))),
        rules=(
            Rule(id=1, model_alias="chat", destination="pool", upstream_model="small"),
            Rule(id=2, model_alias="chat", destination="b", priority=1),
        ),
    )
    requests = [asyncio.create_task(rig.chat())]
    await eventually(lambda: len(canaries(engine)) >= 2)
    assert rig.status_of(engine).healthy
    requests.append(asyncio.create_task(rig.chat()))
    await eventually(lambda: from_clients(rig) == 2)
    engine.resume.set()
    assert {answer.endpoint for answer in await asyncio.gather(*requests)} == {engine.url}
    assert not spare.requests
    assert {each.body["model"] for each in canaries(engine)} == {"small"}


async def test_new_requests_avoid_a_silent_engine(rig):
    await rig.start(engines=2)
    home, other, question = await home_and_other(rig)
    home.fault = "hang"
    first = asyncio.create_task(rig.chat(question))
    await eventually(lambda: "too busy" in rig.status_of(home).detail)
    assert (await rig.chat(question)).endpoint == other.url
    home.resume.set()
    assert (await first).endpoint == home.url


async def test_a_request_moves_once_the_engines_own_counter_has_stopped(rig):
    await rig.start(engines=2, pages={"/metrics": (200, "")})
    home, other, question = await home_and_other(rig)
    home.fault = "hang"
    request = asyncio.create_task(rig.chat(question))
    await count_tokens(home, 50)
    assert (request.done(), rig.status_of(home).detail) == (False, "")
    assert (await request).endpoint == other.url
    assert rig.status_of(home).problem == "stalled"
    await eventually(lambda: home.cancelled)

    home.fault = None
    await eventually(lambda: rig.status_of(home).healthy)
    assert not rig.state.in_flight.busy


async def test_a_request_that_may_still_be_running_is_not_sent_again(rig, monkeypatch):
    monkeypatch.setattr(attempt, "SILENCE_SECONDS", 1.5)
    await rig.start(engines=2, fault="hang")
    answer = await rig.chat(stream=True)
    assert (answer.status, "nothing moved" in answer.message) == (504, True)
    assert from_clients(rig) == 1


async def test_an_endpoint_that_works_is_never_sent_a_canary(rig):
    engine = await rig.start()
    await rig.chat()
    engine.pages["/health"] = (503, "loading")
    await eventually(lambda: rig.status_of(engine).problem == "unreachable")
    del engine.pages["/health"]
    await eventually(lambda: rig.status_of(engine).healthy)
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("owner", "path", "page", "window"),
    [
        (
            "vllm",
            "/metrics",
            'vllm:cache_config_info{block_size="512",kv_cache_size_tokens="4000",'
            'num_gpu_blocks="99"} 1.0\n' * 2,
            32_768,
        ),
        (
            "sglang",
            "/server_info",
            '{"max_total_num_tokens": 4000, "max_req_input_len": 3994, "dp_size": 2}',
            3994,
        ),
    ],
)
async def test_an_engine_tells_the_size_of_its_pool(rig, owner, path, page, window):
    engine = await rig.start(owned_by=owner, max_model_len=32_768, pages={path: (200, page)})
    (endpoint,) = rig.state.endpoints
    assert await eventually(lambda: endpoint.capacity_tokens) == 8000
    assert rig.status_of(engine).max_model_len == window


async def test_llama_cpp_is_sent_no_more_requests_than_it_has_slots(rig):
    props = {"/props": (200, '{"total_slots": 2}')}
    engine = await rig.start(owned_by="llamacpp", pages=props, fault="hang")
    await eventually(lambda: rig.status_of(engine).load.max_in_flight == 2)
    flood = asyncio.gather(*(rig.chat(user(f"{n}?")) for n in range(20)))
    await eventually(lambda: rig.status_of(engine).queued == 18 and from_clients(rig) == 2)
    engine.resume.set()
    assert {answer.status for answer in await flood} == {200}
