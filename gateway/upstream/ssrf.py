"""Which hosts are public, and where no destination may lead: link-local and metadata addresses."""

import asyncio
import ipaddress
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network

LOOK_UP_SECONDS = 2.0

_PRIVATE_SUFFIXES = (".localhost", ".local", ".localdomain", ".internal", ".lan", ".arpa", ".svc")
# Most clouds answer at a link-local address. These are the ones that do not.
_METADATA_ADDRESSES = frozenset(
    map(
        ipaddress.ip_address,
        (
            "fd00:ec2::254",  # AWS
            "fd00:ec2::23",  # AWS, a pod's identity
            "fd20:ce::254",  # Google
            "168.63.129.16",  # Azure
            "100.100.100.200",  # Alibaba
            "192.0.0.192",  # Oracle
            "fd00:c1::a9fe:a9fe",  # Oracle
        ),
    )
)
_METADATA_NAMES = frozenset(
    {"metadata.google.internal", "metadata.goog", "instance-data", "instance-data.ec2.internal"}
)
# Mapped, compatible, translated and NAT64 addresses end with the IPv4 address that they lead to.
_ENDING_IN_IPV4 = tuple(
    map(
        IPv6Network, ("::ffff:0:0/96", "::/96", "::ffff:0:0:0/96", "64:ff9b::/96", "64:ff9b:1::/48")
    )
)


class ForbiddenHost(ValueError):
    """Its message says why, and what to give instead."""


def check_host(host: str) -> None:
    """Raises ForbiddenHost for a forbidden name, or such an address in any spelling. Pure."""
    if kind := forbidden_as(host):
        raise ForbiddenHost(f"{host} is a {kind} address. Give the engine's own address.")


async def permitted_addresses(host: str) -> list[str]:
    """Connect to these and never to the name, which may stand for something else by then.

    Raises ForbiddenHost if it has none, and OSError if the look-up fails.
    """
    check_host(host)
    if address := _parse(host):
        return [str(address)]
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if permitted := [each for each in addresses if not forbidden_as(each)]:
        return permitted
    raise ForbiddenHost(
        f"{host} leads to a link-local or metadata address. Give the engine's own address."
    )


async def is_public(host: str) -> bool:
    """Whether a host is on the internet, as far as this machine can tell.

    A gateway may have no outside DNS, so a name that it cannot look up is judged by its form.
    """
    host = host.strip("[]").rstrip(".").lower()
    if address := _parse(host):
        return _is_global(address)
    if "." not in host or host.endswith(_PRIVATE_SUFFIXES):
        return False
    try:
        async with asyncio.timeout(LOOK_UP_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, None)
    except (socket.gaierror, TimeoutError):
        return True
    except (OSError, UnicodeError):
        return False
    return all(_is_global(ipaddress.ip_address(entry[4][0])) for entry in found)


def _is_global(address: IPv4Address | IPv6Address) -> bool:
    address = _carried_ipv4(address) or address
    return address.is_global and not address.is_multicast and address not in _METADATA_ADDRESSES


def forbidden_as(host: str) -> str | None:
    host = host.strip("[]").partition("%")[0].rstrip(".").lower()
    if host in _METADATA_NAMES:
        return "metadata"
    if (address := _parse(host)) is None:
        return None
    address = _carried_ipv4(address) or address
    if address.is_link_local:
        return "link-local"
    return "metadata" if address in _METADATA_ADDRESSES else None


def _parse(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))  # octal, hexadecimal, or fewer than four parts
    return None


def _carried_ipv4(address: IPv4Address | IPv6Address) -> IPv4Address | None:
    if isinstance(address, IPv4Address):
        return None
    if any(address in network for network in _ENDING_IN_IPV4):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour
