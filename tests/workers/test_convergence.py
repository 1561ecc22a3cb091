"""A worker moves its engines toward the catalog, and keeps them there."""

import asyncio
import os
import signal

import psutil
import pytest

from bus.topics import CATALOG
from tests.messages import user
from tests.parts import eventually
from tests.workers.fake_nvml import Card
from tests.workers.fake_program import install, starts
from tests.workers.hosting import hosting, placement
from workers.machine.torch_build import TorchBuild

HELLO = {"model": "chat", "messages": [user("Hello there, " * 40)]}


def running(folder):
    return [start["pid"] for start in starts(folder) if psutil.pid_exists(start["pid"])]


async def test_a_worker_starts_scales_replaces_and_stops_only_what_changed(worker, tmp_path):
    await worker.want(placement(0), placement(1, worker="another"))
    await worker.reach("ready")
    [first] = running(tmp_path)

    await worker.want(placement(0), placement(1))
    await worker.reach("ready", "ready")
    [kept, second] = running(tmp_path)
    assert kept == first

    await worker.want(placement(0), placement(1, max_running=2))
    await eventually(lambda: len(starts(tmp_path)) == 3)
    assert running(tmp_path)[0] == first
    assert second not in running(tmp_path)

    await worker.want()
    await worker.reach()
    assert running(tmp_path) == []
    assert (await worker.log()).endswith("Stopped.")


async def test_a_killed_engine_returns_at_its_url_with_a_cache_known_to_be_empty(worker, tmp_path):
    await worker.want(placement())
    [before] = await worker.reach("ready")
    await worker.served()
    await worker.rig.post(HELLO)
    holdings = worker.rig.state.index.endpoints

    def credited():
        return before.status.url in holdings and holdings[before.status.url].tree.used

    await eventually(credited)
    os.kill(running(tmp_path)[0], signal.SIGKILL)
    await eventually(lambda: len(starts(tmp_path)) == 2)
    [after] = await worker.reach("ready")
    assert after.status.url == before.status.url
    assert "was ended by signal 9" in await worker.log()
    await eventually(lambda: not credited())


async def test_engines_outlast_a_catalog_that_redis_has_lost(worker, tmp_path):
    await worker.want(placement())
    await worker.reach("ready")
    await worker.rig.link.redis.flushall()
    await worker.reach("ready")  # its heartbeat is back, and the catalog is not
    assert await worker.rig.link.latest(CATALOG) is None
    assert len(running(tmp_path)) == len(starts(tmp_path)) == 1


async def test_a_running_reply_is_finished_before_the_engine_stops(worker, tmp_path):
    await worker.want(placement(model="slow"))
    await worker.served()
    asking = asyncio.create_task(worker.rig.post(HELLO | {"stream": True}))
    await eventually(lambda: worker.rig.state.in_flight.busy)
    await worker.want()
    assert (await asking).events[-1] == "[DONE]"
    await worker.reach()


async def test_a_restart_takes_one_replica_at_a_time(worker, tmp_path):
    await worker.want(placement(0), placement(1))
    await worker.reach("ready", "ready")
    before = running(tmp_path)
    (tmp_path / "hold").touch()
    restarting = asyncio.create_task(worker.agent.restart("pool"))
    await worker.reach("loading", "ready")
    assert len(set(before) & set(running(tmp_path))) == 1
    (tmp_path / "hold").unlink()
    assert await restarting
    assert set(before).isdisjoint(running(tmp_path))


async def test_a_restart_stops_at_a_replica_that_does_not_come_back(worker, tmp_path):
    await worker.want(placement(0), placement(1))
    await worker.reach("ready", "ready")
    (tmp_path / "broken").touch()
    assert not await worker.agent.restart("pool")
    failed, _ = await worker.reach("failed", "ready")
    assert "vllm exited with status 1 while starting" in failed.status.detail
    assert failed.status.detail.endswith("ValueError: no such model")


async def test_engines_that_start_together_divide_the_cores(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.agent.count_cores", lambda: 8)
    async with hosting(rig, {"llamacpp": install(tmp_path, "llama-server")}) as worker:
        await worker.want(placement(0, runtime="llamacpp"), placement(1, runtime="llamacpp"))
        await eventually(lambda: len(starts(tmp_path)) == 2)
    assert all("--threads 4" in " ".join(start["arguments"]) for start in starts(tmp_path))


async def test_an_engine_that_cannot_start_holds_no_cores(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.agent.count_cores", lambda: 8)
    async with hosting(rig, {"vllm": install(tmp_path, "vllm")}) as worker:
        await worker.want(placement(0, "broken"))
        await worker.reach("failed")
        await worker.want(placement(0, "broken"), placement(1))
        assert [engine.threads for engine in await worker.reach("failed", "ready")] == [0, 8]


@pytest.mark.parametrize(("gpus", "seen"), [(None, {"3", "5"}), (2, {"3,5", "6,7"})])
async def test_each_replica_sees_gpus_of_its_own(rig, tmp_path, monkeypatch, nvml, gpus, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5, 6, 7")
    nvml.install(*[Card()] * 8)
    async with hosting(rig, {"vllm": install(tmp_path, "vllm")}) as worker:
        await worker.want(placement(0, gpus=gpus), placement(1, gpus=gpus))
        await eventually(lambda: len(starts(tmp_path)) == 2)
    assert {start["env"]["CUDA_VISIBLE_DEVICES"] for start in starts(tmp_path)} == seen


async def test_a_driver_that_is_too_old_stops_only_ace_engines(rig, tmp_path, monkeypatch, nvml):
    monkeypatch.setattr("workers.machine.devices.installed_torch", lambda: TorchBuild("2.13.0", 13))
    nvml.install(Card(), Card(), driver="550.54.15", cuda=12040)
    async with hosting(rig, {"vllm": install(tmp_path, "vllm")}) as worker:
        await worker.want(placement(0, runtime="ace"), placement(1))
        failed, _ = await worker.reach("failed", "ready")
        assert "driver 550.54.15 is too old" in failed.status.detail
        assert worker.agent.heartbeat().gpu_problem == failed.status.detail
