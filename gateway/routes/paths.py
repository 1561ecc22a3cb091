"""Finds the route that a path names, and tells a client whose base URL is wrong the right path."""

import re

from gateway.apis import APIS
from gateway.asgi import Scope
from gateway.errors import ApiError

_OTHER_PATHS = ("/v2/rerank",)  # Cohere's client has no other
# The routes that reach no engine. A model's name and a session's id may hold slashes.
_LOCAL_ROUTES = {
    re.compile(r"models(/.+)?", re.DOTALL): ("GET",),
    re.compile(r"sessions(/.+)?", re.DOTALL): ("DELETE",),
    re.compile(r"responses/[^/]+"): ("GET", "DELETE"),
}
_LISTED = (*APIS, "models", "responses/ID", "sessions/ID")
_VERSIONS = re.compile(r"^(/+v\d+(?=/))*/*")
_FIRST_SEGMENTS = frozenset({"v1", "v2", *(route.partition("/")[0] for route in APIS)})


def is_for_gateway(scope: Scope) -> bool:
    """Whether a request is for /v1, or comes from a client whose base URL lacks /v1."""
    if scope["path"] == "/models":  # also a page of the console, which takes no key
        return b"authorization" in dict(scope["headers"])
    return scope["path"].lstrip("/").partition("/")[0] in _FIRST_SEGMENTS


def route_of(path: str) -> str:
    """The path under /v1, whatever version it began with."""
    return _VERSIONS.sub("", path)


def check_route(path: str, route: str, method: str) -> None:
    methods = ("POST",) if route in APIS else _local_methods(route)
    if not methods:
        routes = ", ".join(f"/v1/{name}" for name in _LISTED)
        raise ApiError(404, "unknown_route", f"There is no such route. The gateway has {routes}.")
    if path != f"/v1/{route}" and path not in _OTHER_PATHS:
        message = (
            f"There is no such route. Use /v1/{route[:100]}. An OpenAI client's base URL ends in "
            "/v1, and an Anthropic client's does not."
        )
        raise ApiError(404, "unknown_route", message)
    if method not in methods:
        message = f"This route takes {' or '.join(methods)}, not {method}."
        raise ApiError(405, "method_not_allowed", message)


def _local_methods(route: str) -> tuple[str, ...]:
    return next((each for pattern, each in _LOCAL_ROUTES.items() if pattern.fullmatch(route)), ())
