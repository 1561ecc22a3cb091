"""No destination leads to a link-local or metadata address. No test here opens a connection."""

import asyncio
import socket

import grpc
import pytest

from gateway.endpoints.discovery import resolve
from gateway.upstream import Unreachable, transport_for
from gateway.upstream.ssrf import ForbiddenHost, check_host
from gateway.upstream.url import normalize

FORBIDDEN = [
    "169.254.169.254",
    "169.254.169.254.",
    "169.254.0.1",
    "2852039166",
    "0xA9FEA9FE",
    "0xa9.0xfe.0xa9.0xfe",
    "0251.0376.0251.0376",
    "169.254.43518",
    "169.16689662",
    "[::ffff:169.254.169.254]",
    "[::ffff:a9fe:a9fe]",
    "[::169.254.169.254]",
    "[64:ff9b::a9fe:a9fe]",
    "[2002:a9fe:a9fe::]",
    "[fe80::1]",
    "[FE80::1%25eth0]",
    "[fd00:ec2::254]",
    "[fd00:0ec2:0:0:0:0:0:0254]",
    "100.100.100.200",
    "168.63.129.16",
    "[::ffff:168.63.129.16]",
    "metadata.google.internal",
    "Metadata.Google.Internal.",
]
SCHEMES = ["http", "https", "grpc"]


class Network:
    """Stands in for DNS, and notes where a connection would have gone."""

    def __init__(self):
        self.answers, self.dialled = [], []

    async def getaddrinfo(self, host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, 0)) for each in self.answers]

    async def create_connection(self, factory, host, port, *, ssl, server_hostname):
        assert server_hostname == ("engine.test" if ssl else None)
        self.dialled.append(host)
        raise ConnectionRefusedError

    def insecure_channel(self, target, options):
        self.dialled.append(target.removeprefix("ipv4:").removesuffix(":8000"))
        raise Unreachable("connection refused")


@pytest.fixture
async def network(monkeypatch):
    network, loop = Network(), asyncio.get_running_loop()
    monkeypatch.setattr(loop, "getaddrinfo", network.getaddrinfo)
    monkeypatch.setattr(loop, "create_connection", network.create_connection)
    monkeypatch.setattr(grpc.aio, "insecure_channel", network.insecure_channel)
    return network


async def refusal_of(url):
    with pytest.raises(Unreachable) as raised:
        await transport_for(url, url, "").call("/health").start()
    return str(raised.value)


@pytest.mark.parametrize("host", FORBIDDEN)
def test_a_forbidden_host_is_refused_in_every_spelling(host):
    with pytest.raises(ForbiddenHost, match="Give the engine's own address"):
        normalize(f"http://{host}:8000")


def test_private_and_loopback_hosts_are_what_engines_have():
    for host in ("127.0.0.1", "::1", "10.0.0.7", "100.100.100.1", "fd00::1", "metadata", "a9fe"):
        assert check_host(host) is None


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_name_is_checked_each_time_that_it_is_connected_to(network, scheme):
    url = f"{scheme}://engine.test:8000"
    network.answers = ["169.254.169.254", "10.0.0.7"]
    assert await refusal_of(url) == "connection refused"
    network.answers = ["169.254.169.254", "fe80::1%eth0"]
    assert "link-local or metadata" in await refusal_of(url)
    assert network.dialled == ["10.0.0.7"]


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_an_address_that_a_worker_advertises_is_checked_too(network, scheme):
    assert "link-local" in await refusal_of(f"{scheme}://2852039166:8000")
    assert network.dialled == []


async def test_a_forbidden_address_of_a_name_is_no_endpoint(network):
    network.answers = ["10.0.0.7", "100.100.100.200"]
    assert await resolve("http://engine.test:8000") == ("http://10.0.0.7:8000",)
