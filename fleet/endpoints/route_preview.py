"""Previews where a request would be routed, using the gateway's routing table."""

import time
from dataclasses import dataclass, field

from bus.catalog import Catalog, DevKey, Rule
from fleet.endpoints.status import Endpoint
from gateway.errors import ApiError
from gateway.routing.rules import RoutingTable, in_order


@dataclass(frozen=True)
class RouteChoice:
    rule: int
    destination: str
    upstream_model: str
    priority: int
    share: float  # of conversations, now; 0 for a fallback and for a destination that is down
    endpoints: list[str]  # those that are healthy and not draining


@dataclass(frozen=True)
class Preview:
    model_alias: str = ""  # the alias that matched
    steps: list[RouteChoice] = field(default_factory=list)
    refusal: str = ""  # what the gateway would answer instead


def preview(catalog: Catalog, key: DevKey, model: str, endpoints: list[Endpoint]) -> Preview:
    if key.expires_at is not None and key.expires_at <= time.time():
        return Preview(refusal="This key has expired.")
    try:
        rules = in_order(RoutingTable(catalog).rules(key, model), conversation=b"")
    except ApiError as error:
        return Preview(refusal=error.message)
    usable = [each for each in endpoints if each.healthy and not each.draining]
    urls = {rule: [e.url for e in usable if e.destination == rule.destination] for rule in rules}
    shares = _shares([rule for rule in rules if urls[rule]])
    steps = [
        RouteChoice(
            r.id, r.destination, r.upstream_model or model, r.priority, shares.get(r, 0), urls[r]
        )
        for r in rules
    ]
    steps.sort(key=lambda choice: (choice.priority, -choice.share, choice.rule))
    return Preview(rules[0].model_alias, steps)


def _shares(usable: list[Rule]) -> dict[Rule, float]:
    """How often each rule comes first, over many conversations."""
    peers = [rule for rule in usable if rule.priority == usable[0].priority]
    if total := sum(rule.weight for rule in peers):
        return {rule: rule.weight / total for rule in peers}
    return dict.fromkeys(peers[:1], 1.0)
