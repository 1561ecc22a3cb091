"""Which endpoints there are, given the catalog, the workers' heartbeats and DNS."""

import ipaddress
import logging
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from msgspec import Struct, structs

from bus.catalog import Catalog, Destination, Task
from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.secret import Secret, SecretError
from gateway.dialects import DIALECTS, GENERIC, Cloud
from gateway.dialects.clouds import cloud_at
from gateway.upstream import Transport, transport_for
from gateway.upstream.headers import checked_headers
from gateway.upstream.redaction import Redaction, names_a_secret
from gateway.upstream.ssrf import ForbiddenHost, permitted_addresses
from gateway.upstream.url import normalize, secrets_in, without_secrets

MAX_ADDRESSES = 256
MIN_PRIVATE_LENGTH = 8  # hiding a shorter header value, such as "1", would garble an error

log = logging.getLogger(__name__)


class Address(Struct, frozen=True, kw_only=True):
    """Where an endpoint is and how to talk to it. A change to any of it makes a new endpoint."""

    url: str
    configured_url: str
    destination: str
    engine: str
    credential: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    query: str = ""  # with the secrets that `url` hides
    capacity_tokens: int | None = None
    boot_id: str = ""  # of a hosted ACE engine
    replica: str = ""  # the name of a hosted engine
    task: Task = "generate"

    def transport(self) -> Transport:
        credential, headers, cloud = self.credential, {}, DIALECTS.get(self.engine)
        if isinstance(cloud, Cloud):
            headers = dict(cloud.headers)
            if cloud.key_header and credential:
                headers[cloud.key_header], credential = credential, ""
        headers.update(self.headers)
        return transport_for(self.url, self.configured_url, credential, headers.items(), self.query)

    def redaction(self) -> Redaction:
        values = {name: value for name, value in self.headers if len(value) >= MIN_PRIVATE_LENGTH}
        tokens = [max(values[name].split(), key=len) for name in values if names_a_secret(name)]
        return Redaction(self.credential, *tokens, *secrets_in(self.query), private=values.values())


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
                yield _hosted(engine, destination.task, secret)
        for address in _configured(destination, secret):
            for url in resolved.get(address.url) or (address.url,):
                yield structs.replace(address, url=url)


def placed_engines(
    catalog: Catalog, workers: Iterable[WorkerHeartbeat]
) -> dict[str, list[HostedEngine]]:
    """By deployment. One that a live worker has yet to report counts as starting."""
    reported = {each.name: {engine.name: engine for engine in each.engines} for each in workers}
    found: dict[str, list[HostedEngine]] = {}
    for each in catalog.placements:
        if each.worker in reported:
            engine = reported[each.worker].get(each.name) or HostedEngine(
                name=each.name,
                deployment=each.deployment,
                model=each.model,
                device="",
                status=EngineStatus(),
            )
            found.setdefault(each.deployment, []).append(engine)
    return found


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
    urls = sorted(parts._replace(netloc=f"{name}{port}").geturl() for name in names)
    return tuple(urls[:MAX_ADDRESSES])


def _serves(engine: HostedEngine) -> bool:
    """An ACE engine that is stopping takes no requests, but its peers still pull from it."""
    status = engine.status
    return status.state == "ready" or (status.state == "stopping" and bool(status.boot_id))


def _hosted(engine: HostedEngine, task: Task, secret: Secret) -> Address:
    is_ace = engine.runtime == "ace"
    return Address(
        url=engine.status.url,
        configured_url=engine.status.url,
        destination=engine.deployment,
        engine=engine.runtime,
        credential=secret.engine_token if is_ace else secret.program_key(engine.deployment),
        boot_id=engine.status.boot_id,
        replica=engine.name,
        task=task,
    )


def _configured(destination: Destination, secret: Secret) -> Iterator[Address]:
    api_key = _api_key(destination, secret)
    headers, queries = _headers_and_queries(destination, secret)
    for text in destination.endpoints:
        try:
            whole = normalize(text)
        except ValueError as error:
            log.warning("Skipped an endpoint of %r: %s", destination.name, error)
            continue
        url, engine = without_secrets(whole), destination.engine
        if DIALECTS.get(engine, GENERIC) is GENERIC and (cloud := cloud_at(url)):
            engine = cloud.name
        # Only a configured ACE engine gets the fleet's token: any server can claim to be one.
        is_ace = destination.engine == "ace" or url.startswith("grpc://")
        yield Address(
            url=url,
            configured_url=url,
            destination=destination.name,
            engine="ace" if is_ace else engine,
            credential=api_key or (secret.engine_token if is_ace else ""),
            headers=tuple(headers.items()),
            query=queries.get(url, urlsplit(whole).query),
            capacity_tokens=destination.kv_capacity_tokens,
        )


def _headers_and_queries(
    destination: Destination, secret: Secret
) -> tuple[dict[str, str], dict[str, str]]:
    try:
        headers = checked_headers(secret.decrypt_mapping(destination.encrypted_headers))
        return headers, secret.decrypt_mapping(destination.encrypted_queries)
    except ValueError as error:
        log.warning("The headers and URL secrets of %r are not sent. %s", destination.name, error)
        return {}, {}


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
