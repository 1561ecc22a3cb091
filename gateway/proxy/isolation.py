"""How a request is kept apart from other tenants' at an engine that takes no salt for it."""

from collections.abc import Collection
from typing import NamedTuple

from gateway.dialects import DIALECTS, Cloud
from gateway.dialects.dialect import CHAT
from gateway.prompt.tenant_mark import mark_comes_first
from gateway.proxy.router import Route
from gateway.request import ParsedRequest


class Isolation(NamedTuple):
    marked: bool = False  # the prompt begins with the tenant's mark
    no_reuse: bool = False  # reuse is turned off if the engine can, and is not reported


_NOT_NEEDED = Isolation()


def isolation_of(
    request: ParsedRequest, route: Route, omitted_fields: Collection[str]
) -> Isolation:
    """`omitted_fields` are those that the endpoint has refused."""
    dialect, table = route.endpoint.dialect, request.head.routing_table
    setting = table.destination(route.rule.destination).tenant_mark
    is_salted = request.api.route in dialect.salted_routes and "cache_salt" not in omitted_fields
    # An unknown server may ignore the salt. One behind https is taken for a provider, whose
    # prompts are changed only on request.
    is_salted &= dialect.salt_is_certain or route.endpoint.url.startswith("https:")
    # A server that only answers like a cloud may be a proxy in front of the operator's engines.
    is_named_cloud = isinstance(DIALECTS.get(route.endpoint.address.engine), Cloud)
    goes_unmarked = is_salted or is_named_cloud
    if dialect.takes_directive or setting == "never" or (goes_unmarked and setting == "auto"):
        return _NOT_NEEDED
    if not table.shares_engines(route.rule.destination, request.head.key.tenant):
        return _NOT_NEEDED
    is_chat = request.api.route == CHAT
    return Isolation(marked=is_chat, no_reuse=not (is_chat and mark_comes_first(request.fields)))
