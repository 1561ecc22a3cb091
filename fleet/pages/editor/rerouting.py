"""Says how a change would move live traffic, by asking the gateway's routing table twice."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from bus.catalog import Catalog, DevKey
from fleet import models
from fleet.catalog.publish import build_catalog
from fleet.endpoints.route_preview import shares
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


Route = tuple[Share, ...]  # where requests go while every destination is up; empty for 404
Move = tuple[str, Route, Route]  # a model's name, and its route before and after


class Routes:
    def __init__(self, catalog: Catalog, destination_ids: dict[str, int]) -> None:
        self._rules = set(catalog.rules)
        self._keys = {key.id: key for key in (_ANY_KEY, *catalog.keys)}
        self._table = RoutingTable(catalog)
        self._destination_ids = destination_ids

    @classmethod
    def now(cls) -> "Routes":
        return cls(build_catalog(), dict(models.Destination.objects.values_list("name", "id")))

    def differences(self, after: "Routes") -> list[str]:
        """A sentence for each model that is served now, and would be served otherwise or not."""
        moves: dict[Move, list[DevKey]] = defaultdict(list)
        for key, name in self._candidates(after):
            old, new = self._route(key, name), after._route(after._keys[key.id], name)
            if old and old != new:
                moves[name, old, new].append(key)
        sentences = [_sentence(move, keys) for move, keys in sorted(moves.items())]
        if len(sentences) > _MOST_SENTENCES:
            sentences[_MOST_SENTENCES:] = [f"{len(moves) - _MOST_SENTENCES} more routes change."]
        return sentences

    def _candidates(self, after: "Routes") -> Iterator[tuple[DevKey, str]]:
        """Each key with the names whose route may differ. What its `models` lose is left out."""
        names = {rule.model_alias for rule in self._rules | after._rules}
        names.update(name for key in self._keys.values() for name in key.models if "*" not in name)
        changed = {rule.model_alias for rule in self._rules ^ after._rules}
        touched = [name for name in names if any(matches(alias, name) for alias in changed)]
        for key in self._keys.values():
            if later := after._keys.get(key.id):
                for name in touched if later.tenant == key.tenant else names:
                    if not later.models or any(matches(each, name) for each in later.models):
                        yield key, name

    def _route(self, key: DevKey, name: str) -> Route:
        rules = sorted(self._table.find(key, name), key=lambda rule: (rule.priority, rule.id))
        return tuple(
            Share(self._destination_ids[r.destination], r.upstream_model, part, r.destination)
            for r, part in shares(rules).items()
            if part
        )


def _sentence(move: Move, keys: list[DevKey]) -> str:
    name, old, new = move
    now, then = (" and ".join(map(str, route)) for route in (old, new))
    verb = "be split between" if len(new) > 1 else "go to"
    outcome = f"{verb} {then}" if new else "get 404"
    sentence = f"Requests for “{name}” go to {now} now. They will {outcome}."
    affected = listed(key.name for key in keys if key != _ANY_KEY)
    return f"{sentence} Keys affected: {affected}." if affected else sentence
