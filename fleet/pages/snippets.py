"""Chooses the address, the model and the window that the console's client snippets name."""

from contextlib import suppress
from typing import Any

from django.conf import settings
from django.http import HttpRequest

from bus import catalog
from fleet.catalog.publish import catalog_key, catalog_rules
from fleet.catalog.routes import routing_table
from fleet.endpoints.status import Presence
from fleet.models import DevKey
from fleet.pages import recipes
from fleet.pages.recipes import RECIPES, Connection
from gateway.errors import ApiError
from gateway.routing.rules import RoutingTable

ASSUMED_WINDOW = 32_768  # for a model whose engines report none
PLACEHOLDER_KEY = "YOUR_KEY"
PLACEHOLDER_MODEL = "YOUR_MODEL"


def curl_snippet(request: HttpRequest, alias: str | None = None) -> str:
    """A request for this alias, or else for the oldest that every key has."""
    shared = (rule for rule in catalog_rules() if not (rule.dev_key or rule.tenant))
    alias = alias or next((rule.model_alias for rule in shared), PLACEHOLDER_MODEL)
    return recipes.curl(Connection(_root(request), "$ACE_KEY", _example(alias), ASSUMED_WINDOW))


def key_snippets(request: HttpRequest, key: DevKey) -> dict[str, Any]:
    """A template's `snippets` by caption, and the `connection` that they make."""
    root, secret = _root(request), key.secret or PLACEHOLDER_KEY
    aliases = _aliases(routing_table(), catalog_key(key))
    alias, model, window = "", PLACEHOLDER_MODEL, None
    if aliases:
        alias = min(aliases, key=lambda name: ("*" in name, min(rule.id for rule in aliases[name])))
        alias = request.GET["model"] if request.GET.get("model") in aliases else alias
        model, window = _example(alias), _window(aliases[alias])
    connection = Connection(root, secret, model, window or ASSUMED_WINDOW)
    return {
        "snippets": {caption: recipe(connection) for caption, recipe in RECIPES.items()},
        "connection": connection,
        "models": list(aliases),
        "alias": alias,
        "window_is_known": window is not None,
    }


def _aliases(table: RoutingTable, key: catalog.DevKey) -> dict[str, list[catalog.Rule]]:
    """Also the key's own wildcards, which may be narrower than any alias."""
    aliases = table.aliases(key)
    for pattern in key.models:
        with suppress(ApiError):
            aliases[pattern] = table.rules(key, _example(pattern))
    return aliases


def _root(request: HttpRequest) -> str:
    gateway: str = settings.GATEWAY_URL or request.build_absolute_uri("/")
    return gateway.rstrip("/").removesuffix("/v1")


def _example(alias: str) -> str:
    """A model name that the alias takes."""
    return alias.replace("*", "any")


def _window(rules: list[catalog.Rule]) -> int | None:
    destinations = {rule.destination for rule in rules}
    checks = (check for check in Presence.now().checks() if check.destination in destinations)
    return min(filter(None, (check.max_model_len for check in checks)), default=None)
