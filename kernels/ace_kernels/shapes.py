"""What a model caches for a sequence: one shape for each of its cache components."""

from collections.abc import Mapping
from dataclasses import dataclass

FULL, WINDOW, STATE = "full", "window", "state"


@dataclass(frozen=True, slots=True)
class AttentionShape:
    layers: int  # Only those that keep their KV in this component.
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # Position p sees p - window + 1 to p.


@dataclass(frozen=True, slots=True)
class StateShape:
    """Recurrent layers. Each caches its convolution's last inputs, and a matrix for each head.

    The names are Mamba-2's. Gated DeltaNet calls x the value, B the key, and C the query.
    """

    layers: int
    heads: int
    head_dim: int
    groups: int  # Adjacent heads that share B and C.
    state_dim: int
    taps: int  # The convolution's kernel size.
    delta_rule: bool = False  # Gated DeltaNet, rather than Mamba-2.

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """What is convolved: x, then B, then C."""
        return self.inner + 2 * self.groups * self.state_dim

    @property
    def projected(self) -> int:
        """A layer's input: the gate, the channels, then in Mamba-2 a time step for each head."""
        return self.inner + self.channels + (0 if self.delta_rule else self.heads)

    @property
    def layer_floats(self) -> int:
        return self.inner * self.state_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True, slots=True)
class LatentShape:
    """What compressed attention caches: named vectors of float32, side by side in each slot.

    So a side pool, such as an indexer's keys, follows its slot to every tier and every engine.
    """

    parts: tuple[tuple[str, int], ...]  # Each with its width.
    ratio: int = 1  # The tokens that a slot stands for.
    window: int | None = None

    @property
    def floats(self) -> int:
        return sum(width for _, width in self.parts)


def compressed(ratio: int) -> str:
    """The name of the component that keeps one slot for so many tokens."""
    return f"compressed{ratio}"


Shape = AttentionShape | StateShape | LatentShape
Shapes = Mapping[str, Shape]
