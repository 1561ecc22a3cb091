"""Previews where a request would be routed, using the gateway's routing table."""

import time
from dataclasses import dataclass, field
from typing import TypeVar

from bus.catalog import Catalog, DevKey, Rule
from fleet.endpoints.status import Presence, endpoints, sleeping_destinations
from fleet.models import RoutingRule
from gateway.errors import ApiError
from gateway.routing.rules import RoutingTable, in_order

AnyRule = TypeVar("AnyRule", Rule, RoutingRule)


@dataclass(frozen=True)
class RouteChoice:
    rule: int
    destination: str
    upstream_model: str
    priority: int
    share: float  # of conversations, now; 0 for a fallback and for a destination that is down
    endpoints: list[str]  # those that would serve the request


@dataclass(frozen=True)
class Preview:
    model_alias: str = ""  # the alias that matched
    steps: list[RouteChoice] = field(default_factory=list)
    refusal: str = ""  # what the gateway would answer instead


def preview(catalog: Catalog, key: DevKey, model: str, presence: Presence) -> Preview:
    if key.expires_at is not None and key.expires_at <= time.time():
        return Preview(refusal="This key has expired.")
    try:
        rules = in_order(RoutingTable(catalog).rules(key, model), conversation=b"")
    except ApiError as error:
        return Preview(refusal=error.message)
    known, sleeping = endpoints(presence), sleeping_destinations(presence)
    routable = {
        rule: [each for each in known if each.destination == rule.destination and each.routable]
        for rule in rules
    }
    share_of = shares([rule for rule in rules if routable[rule] or rule.destination in sleeping])
    steps = [
        RouteChoice(
            rule.id,
            rule.destination,
            rule.upstream_model or model,
            rule.priority,
            share_of.get(rule, 0),
            [e.url for e in routable[rule] if e.for_rule(model, rule.upstream_model).serving],
        )
        for rule in rules
    ]
    steps.sort(key=lambda choice: (choice.priority, -choice.share, choice.rule))
    return Preview(rules[0].model_alias, steps)


def shares(usable: list[AnyRule]) -> dict[AnyRule, float]:
    """How often each rule comes first, over many conversations. `usable` is sorted by priority."""
    peers = [rule for rule in usable if rule.priority == usable[0].priority]
    if total := sum(rule.weight for rule in peers):
        return {rule: rule.weight / total for rule in peers}
    return dict.fromkeys(peers[:1], 1.0)
