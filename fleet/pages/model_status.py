"""A model as the pages show it: an alias, the routes that its rules make, and their endpoints."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from django.db.models import Prefetch, QuerySet

from fleet.endpoints.route_preview import shares
from fleet.endpoints.status import Endpoint
from fleet.models import Destination, ModelAlias, RoutingRule
from fleet.pages.destination_status import DestinationStatus, statuses

_RULES = RoutingRule.objects.select_related("tenant", "dev_key").order_by("priority", "id")
_LABELS = {  # worst first
    "down": "Not serving",
    "degraded": "Partly serving",
    "checking": "Checking",
    "waking": "Waking",
    "healthy": "Serving",
    "asleep": "Asleep",
}
_WELL = ("waking", "healthy", "asleep")


@dataclass(frozen=True)
class Step:
    rule: RoutingRule
    status: DestinationStatus  # its endpoints are judged for this rule's model
    share: float  # of the route's conversations, now


@dataclass(frozen=True)
class Route:
    """The rules that apply to one audience: everyone, a tenant or a key."""

    audience: str
    steps: list[Step]

    @property
    def state(self) -> str:
        taken = [s.status for s in self.steps if s.share and (s.status.serving or s.status.wakes)]
        if taken:
            if any(step.status.state not in _WELL for step in self.steps):
                return "degraded"
            return min((status.state for status in taken), key=_WELL.index)
        return "checking" if any(s.status.state == "checking" for s in self.steps) else "down"

    @property
    def label(self) -> str:
        return _LABELS[self.state]


@dataclass(frozen=True)
class ModelStatus:
    alias: ModelAlias
    routes: list[Route]

    @property
    def state(self) -> str:
        states = {route.state for route in self.routes}
        if "down" in states and states & {*_WELL, "degraded"}:
            return "degraded"
        return min(states, key=list(_LABELS).index, default="down")

    @property
    def label(self) -> str:
        return _LABELS[self.state]

    @property
    def destinations(self) -> list[str]:
        steps = (step for route in self.routes for step in route.steps)
        return list(dict.fromkeys(step.status.destination.name for step in steps))

    @property
    def endpoints(self) -> list[Endpoint]:
        """Each one once, though several rules may lead to it."""
        steps = (step for route in self.routes for step in route.steps)
        return list({each.id: each for step in steps for each in step.status.endpoints}.values())

    @property
    def serving(self) -> int:
        return sum(endpoint.serving for endpoint in self.endpoints)

    @property
    def in_flight(self) -> int:
        return sum(endpoint.in_flight for endpoint in self.endpoints)

    @property
    def queued(self) -> int:
        steps = (step for route in self.routes for step in route.steps)
        held = {step.status.destination.pk: step.status.held for step in steps}
        return sum(endpoint.queued for endpoint in self.endpoints) + sum(held.values())

    @property
    def is_well(self) -> bool:
        return self.state in _WELL


def aliases_with_rules() -> QuerySet[ModelAlias]:
    return ModelAlias.objects.prefetch_related(Prefetch("rules", _RULES)).order_by("name")


def model_statuses(aliases: Iterable[ModelAlias]) -> list[ModelStatus]:
    """`aliases` come from `aliases_with_rules()`."""
    destinations = {each.destination.pk: each for each in statuses(Destination.objects.all())}
    return [ModelStatus(alias, _routes(alias, destinations)) for alias in aliases]


def _routes(alias: ModelAlias, destinations: dict[int, DestinationStatus]) -> list[Route]:
    audiences: dict[tuple[int, int], dict[RoutingRule, DestinationStatus]] = defaultdict(dict)
    for rule in alias.rules.all():
        if status := destinations.get(rule.destination_id):  # it may have been deleted just now
            judged = [each.for_rule(alias.name, rule.upstream_model) for each in status.endpoints]
            audience = (rule.dev_key_id, 0) if rule.dev_key_id else (0, rule.tenant_id or 0)
            audiences[audience][rule] = replace(status, endpoints=judged)
    return [_route(rules) for _, rules in sorted(audiences.items())]


def _route(rules: dict[RoutingRule, DestinationStatus]) -> Route:
    usable = [
        rule
        for rule, status in rules.items()
        if status.wakes or any(each.routable for each in status.endpoints)
    ]
    share_of, first = shares(usable), next(iter(rules))
    audience = f"tenant {first.tenant}" if first.tenant else "everyone"
    return Route(
        f"key {first.dev_key}" if first.dev_key else audience,
        [Step(rule, status, share_of.get(rule, 0)) for rule, status in rules.items()],
    )
