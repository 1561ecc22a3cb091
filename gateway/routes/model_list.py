"""The answer to /v1/models: the aliases that a key may ask for."""

from bus.catalog import DevKey, Rule
from gateway.endpoints.registry import Endpoints
from gateway.routing.rules import RoutingTable


def model_list(routing_table: RoutingTable, endpoints: Endpoints, key: DevKey) -> object:
    """A wildcard is not listed: clients would offer it as a model."""
    aliases = routing_table.aliases(key).items()
    cards = [_card(name, rules, endpoints) for name, rules in aliases if "*" not in name]
    return {"object": "list", "data": cards}


def model_card(routing_table: RoutingTable, endpoints: Endpoints, key: DevKey, name: str) -> object:
    return _card(name, routing_table.rules(key, name), endpoints)


def _card(name: str, rules: list[Rule], endpoints: Endpoints) -> object:
    """An alias's model object. `max_model_len` is the smallest among its endpoints."""
    windows = (
        endpoint.window_of(rule.upstream_model or name)
        for rule in rules
        for endpoint in endpoints.of(rule.destination)
    )
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "ace-fleet",
        "max_model_len": min(filter(None, windows), default=None),
    }
