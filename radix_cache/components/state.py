"""Recurrent (Mamba) state: a prefix needs a checkpoint at exactly its end."""

from dataclasses import dataclass, field

from radix_cache.components.base import Component

STATE = "state"


@dataclass(frozen=True)
class State(Component):
    name: str = field(default=STATE, kw_only=True)

    per_element = False

    def start(self, length: int) -> int:
        return max(0, length - 1)
