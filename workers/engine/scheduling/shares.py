"""How the batch's places are shared, and who gives one up.

Places are shared between priorities by their weights, and then equally between tenants, between
the keys of a tenant, and between the end users of a key. Every choice of `n` takes a place.
"""

from collections import defaultdict
from collections.abc import Iterable

from bus.cache import Flow
from bus.catalog import PRIORITY_WEIGHTS
from workers.engine.scheduling.sequence import Sequence

Group = tuple[object, ...]  # the first fields of a Flow: a priority, a tenant in it, and so on

_WEIGHTS: dict[Group, int] = {(name,): weight for name, weight in PRIORITY_WEIGHTS.items()}


def groups_of(flow: Flow) -> list[Group]:
    """The groups that a flow belongs to, widest first."""
    return [flow[:depth] for depth in range(1, len(flow) + 1)]


def weight_of(group: Group) -> int:
    return _WEIGHTS.get(group, 1)


class Shares:
    """The places that each group holds."""

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        """`sequences` come oldest first."""
        self._order = {sequence: index for index, sequence in enumerate(sequences)}
        self._members: dict[Group, list[Sequence]] = defaultdict(list)
        for sequence in self._order:
            for group in groups_of(sequence.flow):
                self._members[group].append(sequence)
        self._subgroups: dict[Group, list[Group]] = defaultdict(list)
        self._with_several: dict[Group, list[Group]] = defaultdict(list)  # only these can give
        for group, members in self._members.items():
            self._subgroups[group[:-1]].append(group)
            if len(members) > 1:
                self._with_several[group[:-1]].append(group)

    def places(self, group: Group) -> int:
        return len(self._members.get(group, ()))

    def tokens(self, flow: Flow) -> int:
        return sum(sequence.length for sequence in self._members.get(flow, ()))

    def holds_more(self, flow: Flow, other: Flow) -> bool:
        """Compares two flows by the widest groups that they do not share."""
        for ours, theirs in zip(groups_of(flow), groups_of(other), strict=True):
            if ours != theirs:
                return self._load(ours) > self._load(theirs)
        return False

    def newest_of_largest(self) -> Sequence:
        return self._newest_in(self._subgroups[()])

    def victim_for(self, flow: Flow) -> Sequence | None:
        """A sequence whose group would hold no less than the flow's after giving it that place.

        No priority gives to a lower one.
        """
        for own in groups_of(flow):
            givers = [
                group
                for group in self._with_several.get(own[:-1], ())
                if weight_of(group) <= weight_of(own)
                and self._load(group, change=-1) >= self._load(own, change=1)
            ]
            if givers:
                return self._newest_in(givers)
        return None

    def take_victims(self, flow: Flow) -> list[Sequence]:
        """Removes and returns all that the flow may preempt, in that order."""
        victims = []
        while victim := self.victim_for(flow):
            for group in groups_of(victim.flow):
                self._members[group].remove(victim)
            victims.append(victim)
        return victims

    def _load(self, group: Group, change: int = 0) -> float:
        return (self.places(group) + change) / weight_of(group)

    def _newest_in(self, groups: list[Group]) -> Sequence:
        """The newest sequence of the largest group's largest subgroup, and so on down."""
        largest = max(
            filter(self.places, groups),
            key=lambda group: (self._load(group), self._order[self._members[group][-1]]),
        )
        subgroups = self._subgroups.get(largest)
        return self._newest_in(subgroups) if subgroups else self._members[largest][-1]
