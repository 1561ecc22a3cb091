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
    """Mamba-2 layers. Each caches its convolution's last inputs, and a matrix for each head."""

    layers: int
    heads: int
    head_dim: int
    groups: int  # Adjacent heads that share B and C.
    state_dim: int
    taps: int  # The convolution's kernel size.

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """What is convolved: x, then B, then C."""
        return self.inner + 2 * self.groups * self.state_dim

    @property
    def projected(self) -> int:
        """A layer's input: the gate, the channels, then a time step for each head."""
        return self.inner + self.channels + self.heads

    @property
    def layer_floats(self) -> int:
        return self.inner * self.state_dim + (self.taps - 1) * self.channels


Shape = AttentionShape | StateShape
Shapes = Mapping[str, Shape]
