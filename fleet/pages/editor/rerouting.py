"""Says how a change would move live traffic, by asking the gateway's routing table twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from django.db.models import Q

from bus.catalog import Catalog, DevKey
from fleet import models
from fleet.catalog.publish import catalog_keys, catalog_rules, catalog_tenants
from fleet.endpoints.route_preview import shares
from fleet.models.keys import EVERY_KEY
from fleet.serializers.warnings import listed
from gateway.routing.rules import RoutingTable, matches

_ANY_KEY = DevKey(id=0, name="", digest="", tenant="")  # follows the rules that are for everyone
_MOST_SENTENCES = 20


@dataclass(frozen=True, order=True)
class Share:
    """Compared by the destination's id, so that renaming a destination moves nothing."""

    destination_id: int
    upstream_model: str
    part: float
    destination: str = field(compare=False)

    def __str__(self) -> str:
        model = f" as {self.upstream_model}" if self.upstream_model else ""
        part = f" ({self.part:.0%})" if self.part < 1 else ""
        return f"“{self.destination}”{model}{part}"


@dataclass(frozen=True, order=True)
class Route:
    """Where requests go while every endpoint is up. With no shares, they are refused."""

    shares: tuple[Share, ...]
    has_rules: bool

    def __str__(self) -> str:
        return " and ".join(map(str, self.shares))


Move = tuple[str, Route, Route]  # a model's name, and its route before and after


class Routes:
    """The routes of the dev keys that match `keys`, as the database has them now."""

    def __init__(self, keys: Q = EVERY_KEY) -> None:
        rules = catalog_rules()
        self._keys = {key.id: key for key in (_ANY_KEY, *catalog_keys(keys))}
        self._table = RoutingTable(Catalog(rules=rules, tenants=catalog_tenants()))
        running = models.Destination.objects.exclude(deployment__replicas=0)
        self._destination_ids = dict(running.values_list("name", "id"))
        self._rules = {(rule, rule.destination in self._destination_ids) for rule in rules}

    def differences(self, after: "Routes") -> list[str]:
        """A sentence for each model that is served now, and would be served otherwise or not."""
        moves: dict[Move, list[DevKey]] = defaultdict(list)
        for alike, name in self._candidates(after):
            key = alike[0]
            old, new = self._route(key, name), after._route(after._keys[key.id], name)
            if old.shares and old != new:
                moves[name, old, new] += alike
        sentences = [_sentence(move, keys) for move, keys in sorted(moves.items())]
        if len(sentences) > _MOST_SENTENCES:
            sentences[_MOST_SENTENCES:] = [f"{len(moves) - _MOST_SENTENCES} more routes change."]
        return sentences

    def _candidates(self, after: "Routes") -> Iterator[tuple[list[DevKey], str]]:
        """Keys with the names whose route may differ. What their `models` lose is left out."""
        names = {rule.model_alias for rule, _ in self._rules | after._rules}
        names.update(name for key in self._keys.values() for name in key.models if "*" not in name)
        changed = {rule.model_alias for rule, _ in self._rules ^ after._rules}
        touched = [name for name in names if any(matches(alias, name) for alias in changed)]
        for alike in self._routed_alike(after):
            key, later = alike[0], after._keys[alike[0].id]
            for name in touched if later.tenant == key.tenant else names:
                if not later.models or any(matches(each, name) for each in later.models):
                    yield alike, name

    def _routed_alike(self, after: "Routes") -> list[list[DevKey]]:
        """The keys that remain, in groups that have the same routes before and after."""
        with_rules = {rule.dev_key for rule, _ in self._rules | after._rules}
        groups: dict[Hashable, list[DevKey]] = defaultdict(list)
        for key in self._keys.values():
            if later := after._keys.get(key.id):
                alone = key.id if key.id in with_rules else None
                groups[alone, key.tenant, key.models, later.tenant, later.models].append(key)
        return list(groups.values())

    def _route(self, key: DevKey, name: str) -> Route:
        rules = sorted(self._table.find(key, name), key=lambda rule: (rule.priority, rule.id))
        running = [rule for rule in rules if rule.destination in self._destination_ids]
        found = (
            Share(self._destination_ids[r.destination], r.upstream_model, part, r.destination)
            for r, part in shares(running).items()
            if part
        )
        return Route(tuple(found), has_rules=bool(rules))


def _sentence(move: Move, keys: list[DevKey]) -> str:
    name, old, new = move
    if new.shares:
        outcome = f"be split between {new}" if len(new.shares) > 1 else f"go to {new}"
    else:
        outcome = "fail, as only a stopped deployment is left" if new.has_rules else "get 404"
    sentence = f"Requests for “{name}” go to {old} now. They will {outcome}."
    affected = listed(key.name for key in sorted(keys, key=lambda key: key.id) if key != _ANY_KEY)
    return f"{sentence} Keys affected: {affected}." if affected else sentence
