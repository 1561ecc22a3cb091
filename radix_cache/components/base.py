"""The interface between the tree and a component."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from radix_cache.node import Slots


@dataclass(frozen=True)
class Component(ABC):
    """One kind of cached data, with the size of its pool in each tier (0 turns a tier off)."""

    capacity: int
    _: KW_ONLY
    name: str
    host: int = 0
    disk: int = 0

    per_element: ClassVar[bool] = True
    """Slots run along the key's elements; otherwise one slot that stands at a node's end."""

    whole_path: ClassVar[bool] = False
    """Every longer prefix needs these slots too, so losing them loses all that lies below."""

    def __post_init__(self) -> None:
        if min(self.capacity, self.host, self.disk) < 0:
            raise ValueError(f"the pools of {self.name!r} cannot have a negative size")

    @property
    def elements_per_slot(self) -> int:
        return 1

    @abstractmethod
    def start(self, length: int) -> int:
        """The first element whose slots a prefix of `length` needs. Never falls as that grows."""

    def size(self, slots: Slots) -> int:
        """How much of a pool these slots fill."""
        return len(slots)

    def tokens(self, slots: Slots | None, length: int) -> int:
        """How many tokens the first `length` elements of a node with these slots stand for."""
        return length

    def keep(self, slots: Slots, excess: int) -> int:
        """How many leading slots may stay when `excess` must go; 0 evicts the node whole."""
        return 0
