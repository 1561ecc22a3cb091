"""Finds out which engine or cloud an endpoint is, and where its API lies. It asks for no token."""

from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gateway.dialects import DIALECTS, GENERIC, Cloud, Dialect, detect
from gateway.dialects.clouds import OTHER_CLOUD, cloud_of
from gateway.endpoints.discovery import Address
from gateway.upstream.server_info import read_listing
from gateway.upstream.url import has_base_path

NO_SUCH_PAGE = (404, 405, 501)

Fetch = Callable[[str], Awaitable[tuple[int, bytes]]]  # a GET's status and body


class Identity(NamedTuple):
    status: int  # of its list of models
    dialect: Dialect | None  # None: its answers do not tell
    models: dict[str, int | None]
    api_paths: tuple[str, ...]  # one, if the list was found
    adapters: Mapping[str, str] = MappingProxyType({})


async def identify(address: Address, api_paths: tuple[str, ...], fetch: Fetch) -> Identity:
    """Raises what `fetch` does."""
    for api_path in api_paths:
        status, body = await fetch(f"{api_path}/models")
        owners, models, adapters = read_listing(body if status == 200 else b"")
        if models:
            api_paths = (api_path,)
        if status not in NO_SUCH_PAGE:
            break
    dialect = DIALECTS.get(address.engine) or detect(owners)
    if dialect is not GENERIC:
        return Identity(status, dialect, models, api_paths, adapters)
    if status >= 500 and status not in NO_SUCH_PAGE:
        return Identity(status, None, models, api_paths)
    cloud = cloud_of(owners) or await _other_cloud(address, fetch)
    return Identity(status, cloud or (GENERIC if status == 200 else None), models, api_paths)


async def _other_cloud(address: Address, fetch: Fetch) -> Cloud | None:
    """An unknown server is a provider if it is addressed like one, and has no health check."""
    has_providers_url = address.query or has_base_path(address.url)
    if not (has_providers_url or address.credential or address.headers):
        return None
    status, _ = await fetch(GENERIC.health_path)
    # A provider's front door may refuse an unknown path with any status. LiteLLM locks its /health.
    is_missing = status in NO_SUCH_PAGE or (has_providers_url and 300 <= status < 500)
    return OTHER_CLOUD if is_missing else None
