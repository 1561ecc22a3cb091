"""Answers the routes that reach no engine: models, sessions and stored responses."""

from urllib.parse import parse_qs

from bus.cache import CloseSession
from bus.catalog import DevKey, Tenant
from bus.link import BusError, Link
from bus.topics import COMMANDS
from gateway.apis.responses import stored
from gateway.apis.translated import unsupported
from gateway.asgi import Scope
from gateway.errors import ApiError
from gateway.limits.admission import Admission
from gateway.prompt import sessions
from gateway.request import MAX_MODEL_LENGTH
from gateway.routes.model_list import model_card, model_list
from gateway.routing.rules import RoutingTable
from gateway.state import GatewayState
from gateway.store import Store


class LocalRoutes:
    def __init__(self, state: GatewayState, link: Link, store: Store) -> None:
        self._state = state
        self._link = link
        self._store = store

    async def answer(self, route: str, scope: Scope, key: DevKey, table: RoutingTable) -> object:
        """The routes that call Redis count against the key's and the tenant's limits."""
        kind, _, name = route.partition("/")
        if kind == "models" and name:
            return model_card(table, self._state, key, name[:MAX_MODEL_LENGTH])
        if kind == "models":
            return model_list(table, self._state, key)
        tenant = table.tenant(key)
        admission = Admission(self._state.in_flight, key, tenant)
        try:
            admission.admit()
            if kind == "sessions":
                return await self._close_session(tenant, sessions.checked(name, "session_id"))
            if scope["method"] == "DELETE":
                return await stored.delete(self._store.of(tenant.namespace), name)
            if parse_qs(scope["query_string"].decode("latin-1")).get("stream") == ["true"]:
                raise unsupported("stream", "Fetch the stored response whole.")
            return await stored.retrieve(self._store.of(tenant.namespace), name)
        finally:
            admission.release(0)

    async def _close_session(self, tenant: Tenant, session: str) -> dict[str, object]:
        """Only engines know which sessions there are, so an unknown id gets the same answer."""
        salt = self._state.secret.tenant_salt(tenant.namespace)
        try:
            command = CloseSession(name=sessions.hold_name(salt, session))
            await self._link.publish(COMMANDS, [command])
        except BusError:
            message = "Redis is away, so the session is still open. Try again, or let it time out."
            raise ApiError(503, "not_ready", message, retry_after=1) from None
        return {"id": session, "object": "session", "deleted": True}
