"""Models sleep and wake, with a real worker, Redis and gateways, and mock engines as programs."""

import asyncio
import time
from functools import partial
from itertools import groupby

import pytest
from msgspec import structs

from bus.catalog import Destination, Rule
from bus.grant import Grants
from tests.messages import user
from tests.parts import eventually
from tests.workers.fake_nvml import GB, Card
from tests.workers.fake_program import install, starts
from tests.workers.hosting import hosting, placement
from tests.workers.models.folders import LLAMA_8B, write_model


def sleeper(name, idle_seconds=1, model="org/model", **fields):
    return structs.replace(
        placement(model=model),
        name=f"{name}-0",
        deployment=name,
        idle_seconds=idle_seconds,
        **fields,
    )


async def deploy(worker, *placements, fallback=None, overflow=None, **destination):
    """Each deployment gets an alias of its name."""
    names = list(dict.fromkeys(each.deployment for each in placements))
    sleeping = {each.deployment for each in placements if each.idle_seconds}
    destinations = [
        Destination(name=name, hosted=True, may_sleep=name in sleeping, **destination)
        for name in names
    ]
    rules = [
        Rule(id=number, model_alias=name, destination=name, overflow_after_seconds=overflow)
        for number, name in enumerate(names)
    ]
    if fallback:
        destinations.append(Destination(name="cloud", endpoints=(fallback.url,)))
        rules.append(Rule(id=99, model_alias=names[0], destination="cloud", priority=1))
    await worker.rig.publish(placements=placements, destinations=destinations, rules=rules)
    for gateway in worker.rig.gateways:
        await eventually(partial(gateway.state.endpoints.replicas, names[0]))


async def asleep(worker, **options):
    await deploy(worker, sleeper("a"), **options)
    await worker.reach("asleep")
    await eventually(lambda: worker.rig.state.sleeping.state("a") == "wakes")


def queued(rig):
    return sum(sum(each.waiting.values()) for each in rig.state.heartbeat().queues)


async def test_an_idle_model_sleeps_and_a_request_waits_for_it_with_keep_alives(
    worker, tmp_path, monkeypatch
):
    monkeypatch.setattr("gateway.proxy.client.KEEP_ALIVE_SECONDS", 0.1)
    rig, fallback = worker.rig, await worker.rig.add_engine()
    await asleep(worker, fallback=fallback)
    assert [each["id"] for each in (await rig.get("/v1/models")).json["data"]] == ["a"]

    (tmp_path / "hold").touch()
    async with rig.open({"model": "a", "messages": [user("Hi")], "stream": True}) as reply:
        assert (await reply.content.readline()).startswith(b":")
        await worker.reach("loading")
        [queue] = rig.state.heartbeat().queues
        assert (queue.waiting, queue.longest_wait_seconds) == ({"normal": 1}, 0)  # for no alert
        (tmp_path / "hold").unlink()
        assert (await reply.read()).rstrip().endswith(b"[DONE]")
    [record] = await rig.usage(1)
    assert (record.destination, record.status, len(starts(tmp_path))) == ("a", 200, 2)
    assert record.queue_ms > 100


async def test_a_reply_on_another_gateway_keeps_it_awake_also_when_redis_is_emptied(worker):
    rig = worker.rig
    await rig.add_gateway()
    await deploy(worker, sleeper("a", model="slow"))
    asking = asyncio.create_task(rig.chat(model="a", via=1, stream=True, max_tokens=12))
    await eventually(lambda: rig.gateways[1].state.in_flight.busy, 60)
    await rig.link.redis.flushall()
    while not asking.done():
        assert worker.agent.heartbeat().engines[0].status.state == "ready"
        await asyncio.sleep(0.05)
    assert asking.result().events[-1] == "[DONE]"
    await worker.reach("asleep")
    assert (await rig.chat(model="a", max_tokens=1)).status == 200


async def test_a_pins_warm_ups_neither_keep_it_awake_nor_wake_it(worker, tmp_path):
    rig = worker.rig
    await deploy(worker, sleeper("a", idle_seconds=2))
    [engine] = await worker.reach("ready")

    async def warm_up_is_refused():
        grant = Grants(rig.secret).issue(rig.catalog.keys[0], time.time(), engine.status.url)
        return (await rig.chat(model="a", key=grant)).status == 503

    await eventually(lambda: rig.gateways[0].healthy_endpoints("a"))
    await eventually(warm_up_is_refused, 60)
    await worker.reach("asleep")
    assert await warm_up_is_refused()
    assert rig.state.sleeping.demand()[0].idle_seconds is None


async def test_requests_that_race_with_falling_asleep_are_served(worker):
    await deploy(worker, sleeper("a"))
    for delay in (0, 0.3, 0.6):  # while it drains, while its process ends, and after
        assert (await worker.rig.chat(model="a")).status == 200
        await eventually(lambda: worker.agent.heartbeat().engines[0].status.state != "ready")
        await asyncio.sleep(delay)
    assert (await worker.rig.chat(model="a")).status == 200


async def test_a_wake_that_fails_is_an_error_until_the_cause_is_gone(worker, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.process.backoff.RETRY_ON_REQUEST_SECONDS", 2.0)
    await asleep(worker)
    (tmp_path / "broken").touch()
    answer = await worker.rig.chat(model="a")
    assert (answer.status, answer.json["error"]["code"]) == (503, "wake_failed")
    assert "no such model" in (await worker.engines())[0].status.detail
    (tmp_path / "broken").unlink()

    async def served():
        return (await worker.rig.chat(model="a")).status == 200

    await eventually(served, 50)  # sooner than the retry of each minute


async def test_a_wake_that_fails_goes_to_the_fallback(worker, tmp_path):
    fallback = await worker.rig.add_engine()
    await asleep(worker, fallback=fallback)
    (tmp_path / "broken").touch()
    assert (await worker.rig.chat(model="a")).endpoint == fallback.url
    assert len(starts(tmp_path)) == 2


async def test_a_request_that_overflows_still_wakes_the_model(worker, tmp_path):
    fallback = await worker.rig.add_engine()
    await asleep(worker, fallback=fallback, overflow=0)
    assert (await worker.rig.chat(model="a")).endpoint == fallback.url
    assert worker.rig.state.counters.overflows == 1
    await eventually(lambda: len(starts(tmp_path)) == 2, 60)


async def test_a_wait_ends_at_its_limit_or_when_the_client_hangs_up(worker, tmp_path):
    rig = worker.rig
    await asleep(worker, max_queue_seconds=1.5)
    (tmp_path / "hold").touch()
    answer = await rig.chat(model="a")
    assert (answer.status, answer.json["error"]["code"]) == (429, "queue_timeout")
    assert answer.headers["retry-after"]

    await deploy(worker, sleeper("a"))
    asking = asyncio.create_task(rig.chat(model="a"))
    await eventually(lambda: queued(rig) == 1)
    asking.cancel()
    await eventually(lambda: not queued(rig) and not rig.state.queues.queued_bytes.total)


async def test_a_change_of_idle_seconds_restarts_nothing_and_none_wakes_it(worker, tmp_path):
    await deploy(worker, sleeper("a", idle_seconds=None))
    await worker.reach("ready")
    await deploy(worker, sleeper("a", needed_bytes=1))
    await worker.reach("asleep")
    assert len(starts(tmp_path)) == 1
    await deploy(worker, sleeper("a", idle_seconds=None))
    await worker.reach("ready")


@pytest.fixture
async def one_gpu(rig, tmp_path, nvml, monkeypatch):
    nvml.install(Card())
    monkeypatch.setattr("workers.allocation.SHORTEST_PAUSE_SECONDS", 0.5)
    async with hosting(rig, {"vllm": install(tmp_path, "vllm")}) as worker:
        yield worker


async def test_two_busy_models_take_turns_on_one_gpu(one_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.allocation.LONGEST_TURN_SECONDS", 2.0)
    await deploy(one_gpu, *(sleeper(name, 3600, needed_bytes=50 * GB) for name in "ab"))
    served = []

    async def client(name):
        while len(starts(tmp_path)) < 4 or served[-1] != name:
            assert (await one_gpu.rig.chat(model=name)).status == 200
            assert sum(each.threads > 0 for each in one_gpu.agent.heartbeat().engines) <= 1
            served.append(name)
            await asyncio.sleep(0.05)

    await asyncio.gather(client("a"), client("b"))
    turns = [(name, len(list(run))) for name, run in groupby(served)]
    assert len(turns) == len(starts(tmp_path))  # no start was wasted


async def test_a_model_that_runs_out_of_memory_tries_again_alone(one_gpu, tmp_path):
    a, b = (sleeper(name, 3600, needed_bytes=GB) for name in "ab")
    await deploy(one_gpu, a)
    await one_gpu.reach("ready")
    (tmp_path / "full").touch()
    await deploy(one_gpu, a, b)
    assert (await one_gpu.rig.chat(model="b")).status == 200
    await one_gpu.reach("asleep", "ready")


async def test_a_model_that_cannot_be_read_as_it_wakes_keeps_its_parsers(worker, tmp_path):
    await deploy(worker, sleeper("a", model=write_model(tmp_path / "m", LLAMA_8B)))
    await worker.reach("asleep")
    await eventually(lambda: worker.rig.state.sleeping.state("a") == "wakes")
    (tmp_path / "m" / "config.json").unlink()
    assert (await worker.rig.post({"model": "a", "messages": [user("Hi")]})).status == 200
    assert ["hermes" in each["arguments"] for each in starts(tmp_path)] == [True, True]
