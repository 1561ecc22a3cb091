"""What the tree's calls take and return. Slots travel in mappings, by component name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from radix_cache.components import FULL
from radix_cache.keys import Prefix
from radix_cache.node import Node, Slots, Tier
from radix_cache.policies import Visit
from radix_cache.pool import concatenate


class Freed:
    """Device slots that are the caller's again: `freed[FULL]` is an array, perhaps empty."""

    __slots__ = ("_runs",)

    def __init__(self) -> None:
        self._runs: list[tuple[str, Slots]] = []

    def add(self, component: str, slots: Slots) -> None:
        self._runs.append((component, slots))

    def __getitem__(self, component: str) -> Slots:
        return concatenate([slots for name, slots in self._runs if name == component])


@dataclass(slots=True)
class Match:
    """The longest usable prefix."""

    length: int  # key elements
    size: int  # tokens
    node: Node  # holds the last element, perhaps in its middle; the root when nothing matched


@dataclass(slots=True, eq=False)
class Lease:
    """A lock on a prefix, which ends exactly where `node` does."""

    length: int
    size: int
    node: Node
    visit: Visit | None = None  # for the policy, at release


@dataclass(slots=True)
class Run:
    """Consecutive elements' slots, in one tier."""

    tier: Tier
    slots: Slots


@dataclass(slots=True)
class Insert:
    prefix: Prefix
    slots: Mapping[str, Slots]
    """Device slots that the caller gives up. They belong to the *last* elements of the prefix."""
    now: float
    lease: Lease | None = None
    """A lease on a head of the prefix. It is moved to the prefix's end."""
    reply_length: int = 0
    """A hint for the adaptive policy, where the reply is not stored along with its prompt."""
    next_use: Sequence[int] | None = None
    """For each element, when it is next asked for. Only Belady's policy reads it."""


@dataclass(slots=True)
class Inserted:
    node: Node  # where the prefix ends
    known: int  # leading elements that the tree had already
    duplicates: Freed  # the slots it did not take: held already, or short of a whole page


@dataclass(slots=True)
class Evict:
    amount: int  # device slots wanted; tokens, for segments
    now: float
    component: str = FULL
    trim: bool = True  # take only the tail of a leaf that holds more than is wanted
    reason: str = "capacity"


@dataclass(slots=True)
class Evicted:
    freed: Freed  # of any component: one's eviction can make another's slots useless
    transfer: Transfer | None  # demotions; their device slots come back from `finish`


@dataclass(slots=True, eq=False)
class Copy:
    """Move the data in `source_slots` to `target_slots`, one for one."""

    component: str
    source: Tier
    source_slots: Slots
    target: Tier
    target_slots: Slots
    node: Node  # the slots are those of the elements from `start` to this node's end
    start: int
    spoiled: bool = False  # it failed, or reads what a failed copy should have written


@dataclass(slots=True, eq=False)
class Transfer:
    """Copies to make in order, after those of every earlier transfer. Then call `finish`."""

    copies: list[Copy] = field(default_factory=list)
    lease: Lease | None = None  # a load's own lock, so that its request may leave at any time


class PinRefused(ValueError):
    """A pin would take more than the share of a pool that pins may have."""

    def __init__(self, component: str, needed: int, pinned: int, limit: int) -> None:
        super().__init__(
            f"this pin needs {needed:,} more slots of the {component} pool, where pins hold "
            f"{pinned:,} and may hold {limit:,}: remove a pin, shorten this one or enlarge the pool"
        )
        self.component, self.needed, self.pinned, self.limit = component, needed, pinned, limit
