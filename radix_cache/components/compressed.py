"""Compressed attention: a prefix needs one slot for each whole group of its elements."""

from dataclasses import dataclass, field

from radix_cache.components.full import Full

COMPRESSED = "compressed"


@dataclass(frozen=True)
class Compressed(Full):
    """A group's slot belongs to the node that holds its last element, so a short node has none."""

    ratio: int = field(kw_only=True)
    name: str = field(default=COMPRESSED, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio < 1:
            raise ValueError(f"a slot stands for at least one element, not {self.ratio}")

    @property
    def elements_per_slot(self) -> int:
        return self.ratio
