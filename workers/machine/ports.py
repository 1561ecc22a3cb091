"""Where a worker and its engines listen, and the address that they give to others."""

import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

EVERYWHERE = ("0.0.0.0", "::")
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096)


def bind_preferring(host: str, port: int) -> socket.socket:
    """Binds `port`, or any free port if that one is in use."""
    with suppress(OSError):
        return bind(host, port)
    return bind(host, 0)


def authority(host: str, port: int) -> str:
    """`host:port`, as a URL spells it."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def from_this_machine(host: str) -> str:
    """The address at which to call a server of this machine that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def default_host(redis_url: str, advertise: str | None) -> str:
    """The default address to listen on: the private one that reaches Redis, or else loopback."""
    if advertise:
        return "::" if ":" in advertise else "0.0.0.0"
    for address in _source_address_for(urlsplit(redis_url).hostname, socket.AF_INET):
        if _is_routable(address) and not ipaddress.ip_address(address).is_global:
            return address
    return "127.0.0.1"


def from_the_fleet(host: str, redis_url: str) -> str:
    """The address to advertise for `host`. The interface that reaches Redis is preferred."""
    if host not in EVERYWHERE:
        return host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    candidates = [*_source_address_for(urlsplit(redis_url).hostname, family), *_interfaces(family)]
    return next(filter(_is_routable, candidates), from_this_machine(host))


def _source_address_for(peer: str | None, family: socket.AddressFamily) -> list[str]:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        if peer:
            probe.connect((peer, 1))  # only looks up the route: nothing is sent
            return [probe.getsockname()[0]]
    return []


def _interfaces(family: socket.AddressFamily) -> list[str]:
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = (each for name, own in psutil.net_if_addrs().items() if name in up for each in own)
    return [each.address for each in found if each.family == family]


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)
