"""Where endpoints come from: typed URLs, DNS and workers, and who is sent the engine token."""

import pytest

from bus.cache import SendSnapshot
from bus.catalog import Catalog, Destination
from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.topics import COMMANDS, GATEWAYS, WORKERS
from gateway.dialects import DIALECTS
from gateway.endpoints import registry
from gateway.endpoints.discovery import addresses, resolve, with_addresses
from gateway.upstream.url import normalize
from tests.gateway.rig import Rig
from tests.parts import eventually


@pytest.mark.parametrize(
    "text",
    [
        "http://vllm:8000",
        "vllm:8000",
        " http://vllm:8000/ ",
        "HTTP://VLLM:8000/v1",
        "vllm:8000/v1/\r\n",
    ],
)
def test_an_endpoint_has_one_spelling(text):
    assert normalize(text) == "http://vllm:8000"


def test_a_path_before_v1_is_kept_and_a_default_port_is_not():
    assert normalize("https://host:443/llama/v1/") == "https://host/llama"
    assert normalize("grpc://[0:0::1]:50051") == "grpc://[::1]:50051"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "empty"),
        ("ftp://host", "not ftp"),
        ("http://", "host name"),
        ("http:/host", "host name"),
        ("http://host:99999", "port"),
        ("grpc://host", "needs a port"),
        ("http://me:pw@host", "api_key"),
        ("http://host/#a", "no #"),
        ("grpc://host:1?a=b", "no \\?"),
        ("http://a http://b", "one URL"),
        ("http://host/\r\nx: y", "one URL"),
        ("http://[::1", "not a URL"),
        ("http://169.254.1.1", "link-local"),
        ("h" * 600, "at most"),
    ],
)
def test_a_bad_endpoint_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        normalize(text)


def test_a_name_with_several_addresses_is_several_endpoints(secret):
    name = "http://headless:8000/base"
    urls = with_addresses(name, ["10.0.0.2", "10.0.0.1", "fd00::1", "10.0.0.2"])
    catalog = Catalog(destinations=(Destination(name="pool", endpoints=(name,)),))
    assert [(a.url, a.configured_url) for a in addresses(catalog, [], {name: urls}, secret)] == [
        ("http://10.0.0.1:8000/base", name),
        ("http://10.0.0.2:8000/base", name),
    ]


async def test_localhost_is_one_endpoint():
    assert await resolve("http://localhost:8000") == ("http://127.0.0.1:8000",)


async def test_each_address_is_served_under_its_name_and_drained_by_it(rig, monkeypatch):
    name = "http://localhost:" + str((await rig.start(engines=2)).port)

    async def lookup(url):
        return tuple(engine.url for engine in rig.engines) if url == name else ()

    monkeypatch.setattr(registry, "resolve", lookup)
    await rig.publish(destinations=(Destination(name="pool", endpoints=(name,)),))
    await eventually(lambda: rig.gateways[0].healthy_endpoints("pool") == 2)
    engine = rig.engine_at((await rig.chat()).endpoint)
    assert f"http://{engine.requests[0].headers['host']}" == name
    await rig.publish(draining=(name,))
    assert (await rig.chat()).status == 503


async def test_engines_are_detected_by_their_listing(rig):
    owners = {d.owners[0]: d.name for d in DIALECTS.values() if d.owners} | {"anyone": "openai"}
    for owner in owners:
        await rig.add_engine(owned_by=owner)
    await rig.start(engines=0)
    assert [rig.status_of(engine).engine for engine in rig.engines] == list(owners.values())


async def test_an_engine_that_wants_a_key_says_so(rig):
    engine = await rig.start(pages={"/v1/models": (401, "Unauthorized")}, refusal=(401, {}))
    await eventually(lambda: "api_key" in rig.status_of(engine).advice)


@pytest.mark.parametrize(("engine", "trusted"), [("auto", False), ("ace", True)])
async def test_the_engine_token_goes_only_where_the_operator_said_ace(rig, engine, trusted):
    mock = await rig.start(owned_by="ace", destination={"engine": engine})
    await rig.chat()
    token = f"Bearer {rig.secret.engine_token}" if trusted else None
    assert mock.requests[0].headers.get("authorization") == token


async def announce(rig, state="ready", boot_id="first"):
    status = EngineStatus(state=state, url=rig.engines[0].url, boot_id=boot_id)
    engine = HostedEngine(name="e", deployment="pool", model="m", device="cpu", status=status)
    await rig.link.announce(WORKERS, "w", WorkerHeartbeat(name="w", host="h", engines=(engine,)))


async def host(rig):
    engine = await rig.start(owned_by="ace")
    await rig.publish(destinations=(Destination(name="pool", hosted=True),))
    assert (await rig.chat()).status == 503
    await announce(rig)
    await eventually(lambda: rig.gateways[0].healthy_endpoints("pool"))
    return engine


async def test_a_hosted_destination_follows_its_workers(rig):
    engine = await host(rig)
    assert (await rig.chat()).status == 200
    assert engine.requests[0].headers["authorization"] == f"Bearer {rig.secret.engine_token}"
    assert await eventually(lambda: rig.link.latest(COMMANDS)) == SendSnapshot(endpoint=engine.url)

    await announce(rig, boot_id="second")
    await eventually(lambda: rig.state.index.endpoints[engine.url].boot_id == "second")
    await announce(rig, state="stopping")
    await eventually(lambda: not rig.gateways[0].healthy_endpoints("pool"))


async def test_hosted_engines_are_kept_when_redis_comes_back_empty(own_redis, secret):
    async with Rig(own_redis.url, secret) as rig:
        await host(rig)
        await eventually(lambda: rig.link.present(GATEWAYS))
        own_redis.stop()
        assert (await rig.chat()).status == 200
        own_redis.start()
        await rig.link.redis.connection_pool.disconnect()
        await eventually(lambda: rig.link.present(GATEWAYS))
        assert (await rig.chat()).status == 200
