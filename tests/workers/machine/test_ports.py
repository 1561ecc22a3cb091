import socket

import pytest

from tests.workers.fake_program import install
from tests.workers.hosting import hosting, placement
from workers.machine import ports


def test_a_port_in_use_falls_back_to_a_free_one():
    with ports.bind("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        with ports.bind_preferring("127.0.0.1", port) as other:
            assert other.getsockname()[1] != port
    with ports.bind_preferring("127.0.0.1", port) as again:
        assert again.getsockname()[1] == port


def test_a_worker_that_listens_everywhere_gives_an_address_of_its_machine():
    for redis_url in ("redis://127.0.0.1:6379/0", "unix:///run/redis.sock"):
        address = ports.from_the_fleet("0.0.0.0", redis_url)
        assert address != "0.0.0.0"
        socket.create_server((address, 0)).close()


def test_loopback_is_given_only_when_there_is_nothing_else(monkeypatch):
    found = ["127.0.0.1", "169.254.3.4", "192.0.2.7"]
    monkeypatch.setattr(ports, "_interfaces", lambda family: found)
    assert ports.from_the_fleet("0.0.0.0", "redis://127.0.0.1") == "192.0.2.7"
    found.pop()
    assert ports.from_the_fleet("0.0.0.0", "redis://127.0.0.1") == "127.0.0.1"


@pytest.mark.parametrize(
    ("toward_redis", "host"),
    [("10.0.0.7", "10.0.0.7"), ("100.64.0.7", "100.64.0.7"), ("11.0.0.7", "127.0.0.1")],
)
def test_unless_told_a_worker_listens_on_a_private_network_only(monkeypatch, toward_redis, host):
    monkeypatch.setattr(ports, "_source_address_for", lambda peer, family: [toward_redis])
    assert ports.default_host("redis://127.0.0.1", advertise=None) == host


async def test_an_engine_is_announced_at_the_advertised_address(rig, tmp_path):
    async with hosting(rig, {"vllm": install(tmp_path, "vllm")}, advertise="localhost") as worker:
        await worker.want(placement())
        [engine] = await worker.reach("ready")
        assert engine.status.url.startswith("http://localhost:")
        await worker.served()
