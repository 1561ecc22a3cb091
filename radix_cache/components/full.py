"""Full attention: a prefix needs the slot of every one of its elements."""

from dataclasses import dataclass, field

import numpy as np

from radix_cache.components.base import Component
from radix_cache.node import Slots

FULL = "full"


@dataclass(frozen=True)
class Full(Component):
    name: str = field(default=FULL, kw_only=True)

    whole_path = True

    def start(self, length: int) -> int:
        return 0

    def keep(self, slots: Slots, excess: int) -> int:
        return max(0, len(slots) - excess)


@dataclass(frozen=True)
class Segments(Full):
    """An index of someone else's cache: each value is a segment's size in tokens, not a slot."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.host or self.disk:
            raise ValueError("segments hold no data to demote: leave host and disk at 0")

    def size(self, slots: Slots) -> int:
        return sum(slots.tolist())  # several times faster than numpy on a short array

    def tokens(self, slots: Slots | None, length: int) -> int:
        return 0 if slots is None else self.size(slots[:length])

    def keep(self, slots: Slots, excess: int) -> int:
        totals = np.cumsum(slots)
        return int(np.searchsorted(totals, totals[-1] - excess, side="right"))
