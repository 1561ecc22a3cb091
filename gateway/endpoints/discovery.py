"""Which endpoints there are, given the catalog, the workers' heartbeats and DNS."""

import ipaddress
import logging
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from msgspec import Struct, structs

from bus.catalog import Catalog, Destination
from bus.presence import HostedEngine, WorkerHeartbeat
from bus.secret import Secret, SecretError
from gateway.upstream.ssrf import ForbiddenHost, permitted_addresses
from gateway.upstream.url import normalize

MAX_ADDRESSES = 256

log = logging.getLogger(__name__)


class Address(Struct, frozen=True, kw_only=True):
    """Where an endpoint is and how to talk to it. A change to any of it makes a new endpoint."""

    url: str
    configured_url: str
    destination: str
    engine: str
    credential: str = ""
    capacity_tokens: int | None = None
    boot_id: str = ""  # of a hosted ACE engine
    replica: str = ""  # the name of a hosted engine


def addresses(
    catalog: Catalog,
    workers: Iterable[WorkerHeartbeat],
    resolved: Mapping[str, tuple[str, ...]],
    secret: Secret,
) -> Iterator[Address]:
    """`resolved` maps a configured URL to the several that its host name stands for."""
    serving = [each for worker in workers for each in worker.engines if _serves(each)]
    for destination in catalog.destinations:
        for engine in serving if destination.hosted else ():
            if engine.deployment == destination.name:
                yield _hosted(engine, secret)
        for address in _configured(destination, secret):
            for url in resolved.get(address.url) or (address.url,):
                yield structs.replace(address, url=url)


async def resolve(url: str) -> tuple[str, ...]:
    """One URL for each address of the host. None for https: a name there is a load balancer."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        return ()
    try:
        return with_addresses(url, await permitted_addresses(parts.hostname or ""))
    except (OSError, ForbiddenHost):
        return ()


def with_addresses(url: str, hosts: Iterable[str]) -> tuple[str, ...]:
    """One family only, as a machine's IPv4 and IPv6 addresses lead to the same engine."""
    parts = urlsplit(url)
    found = set(map(ipaddress.ip_address, hosts))
    names = [str(host) for host in found if host.version == 4] or [f"[{host}]" for host in found]
    port = f":{parts.port}" if parts.port else ""
    urls = sorted(f"{parts.scheme}://{name}{port}{parts.path}" for name in names)
    return tuple(urls[:MAX_ADDRESSES])


def _serves(engine: HostedEngine) -> bool:
    """An ACE engine that is stopping takes no requests, but its peers still pull from it."""
    status = engine.status
    return status.state == "ready" or (status.state == "stopping" and bool(status.boot_id))


def _hosted(engine: HostedEngine, secret: Secret) -> Address:
    is_ace = engine.runtime == "ace"
    return Address(
        url=engine.status.url,
        configured_url=engine.status.url,
        destination=engine.deployment,
        engine=engine.runtime,
        credential=secret.engine_token if is_ace else secret.program_key(engine.deployment),
        boot_id=engine.status.boot_id,
        replica=engine.name,
    )


def _configured(destination: Destination, secret: Secret) -> Iterator[Address]:
    api_key = _api_key(destination, secret)
    for text in destination.endpoints:
        try:
            url = normalize(text)
        except ValueError as error:
            log.warning("Skipped an endpoint of %r: %s", destination.name, error)
            continue
        # Only a configured ACE engine gets the fleet's token: any server can claim to be one.
        is_ace = destination.engine == "ace" or url.startswith("grpc://")
        yield Address(
            url=url,
            configured_url=url,
            destination=destination.name,
            engine="ace" if is_ace else destination.engine,
            credential=api_key or (secret.engine_token if is_ace else ""),
            capacity_tokens=destination.kv_capacity_tokens,
        )


def _api_key(destination: Destination, secret: Secret) -> str:
    if not destination.encrypted_api_key:
        return ""
    try:
        api_key = secret.decrypt(destination.encrypted_api_key).strip()
    except SecretError as error:
        log.warning("The api_key of %r is not sent. %s", destination.name, error)
        return ""
    if not (api_key.isascii() and api_key.isprintable()):
        log.warning("The api_key of %r is not sent: it must be one ASCII line.", destination.name)
        return ""
    return api_key
