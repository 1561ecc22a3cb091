"""The answer to /v1/models: the aliases that a key may ask for."""

from bus.catalog import DevKey, Rule
from gateway.routing.rules import RoutingTable
from gateway.state import GatewayState


def model_list(routing_table: RoutingTable, state: GatewayState, key: DevKey) -> object:
    """A wildcard is not listed: clients would offer it as a model."""
    aliases = routing_table.aliases(key).items()
    cards = [_card(name, rules, state) for name, rules in aliases if "*" not in name]
    return {"object": "list", "data": cards}


def model_card(routing_table: RoutingTable, state: GatewayState, key: DevKey, name: str) -> object:
    return _card(name, routing_table.rules(key, name), state)


def _card(name: str, rules: list[Rule], state: GatewayState) -> object:
    """An alias's model object. `max_model_len` is the smallest among its endpoints."""
    windows = [
        endpoint.window_of(rule.upstream_model or name)
        for rule in rules
        for endpoint in state.endpoints.of(rule.destination)
    ]
    windows += [state.sleeping.window(rule.destination) for rule in rules]
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "ace-fleet",
        "max_model_len": min(filter(None, windows), default=None),
    }
