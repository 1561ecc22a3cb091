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
from fleet.pages.recipes import ENCODER_RECIPES, RECIPES, Connection
from gateway.errors import ApiError
from gateway.routing.rules import RoutingTable

ASSUMED_WINDOW = 32_768  # for a model whose engines report none
PLACEHOLDER_KEY = "YOUR_KEY"
PLACEHOLDER_MODEL = "YOUR_MODEL"


def curl_snippet(request: HttpRequest, alias: str | None = None) -> str:
    """A request for this alias, or else for the oldest chat model that every key has."""
    rules, table = catalog_rules(), routing_table()
    shared = (rule for rule in rules if not (rule.dev_key or rule.tenant))
    chats = (rule.model_alias for rule in shared if table.task_of([rule]) == "generate")
    alias = alias or next(chats, PLACEHOLDER_MODEL)
    connection = Connection(_root(request), "$ACE_KEY", _example(alias), ASSUMED_WINDOW)
    return recipes.curl(connection, table.task_of(it for it in rules if it.model_alias == alias))


def key_snippets(request: HttpRequest, key: DevKey) -> dict[str, Any]:
    """A template's `snippets` by caption, and the `connection` that they make."""
    root, secret, table = _root(request), key.secret or PLACEHOLDER_KEY, routing_table()
    aliases = _aliases(table, catalog_key(key))
    by_age = sorted(aliases, key=lambda name: ("*" in name, min(it.id for it in aliases[name])))
    asked = [name for name in by_age if name == request.GET.get("model")]
    chosen = {table.task_of(aliases[name]): name for name in (*reversed(by_age), *asked)}
    chat = chosen.get("generate")
    window = _window(aliases[chat]) if chat else None
    model = _example(chat or PLACEHOLDER_MODEL)
    connection = Connection(root, secret, model, window or ASSUMED_WINDOW)
    snippets = {}
    if chat or not aliases:
        snippets = {caption: recipe(connection) for caption, recipe in RECIPES.items()}
    for task in sorted(chosen.keys() & ENCODER_RECIPES):
        encoder = connection._replace(model=_example(chosen[task]))
        snippets |= {caption: recipe(encoder) for caption, recipe in ENCODER_RECIPES[task].items()}
    return {
        "snippets": snippets,
        "connection": connection,
        "models": list(aliases),
        "alias": next(iter(asked), chat),
        "has_chat_model": bool(chat),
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
