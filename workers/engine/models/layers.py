"""The layers that every family is built from, over the fused operations of `ace_kernels`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from torch import Tensor

from ace_kernels.interface import (
    Attention,
    DeltaNet,
    Experts,
    Mamba,
    Matrix,
    Norm,
    Operations,
    Rows,
)

Mixer = Attention | Mamba | DeltaNet


@dataclass(frozen=True, slots=True)
class ResidualBlock(Generic[Matrix]):
    """The norms and projections around a mixer or an MLP."""

    norm: Norm
    input: Matrix
    output: Matrix
    output_norm: Norm | None = None
    gates: Matrix | None = None  # A second projection of the input: see `gated` and `delta_rule`.

    def gated(self, ops: Operations[Rows, Matrix], hidden: Rows, x: Rows) -> Rows:
        if self.gates is None:
            return x
        return ops.sigmoid_gate(x, ops.norm_linear(hidden, self.norm, self.gates))

    def add_to_residual(self, ops: Operations[Rows, Matrix], hidden: Rows, x: Rows) -> Rows:
        if self.output_norm is None:
            return ops.add_linear(hidden, x, self.output)
        return ops.add_normed_linear(hidden, x, self.output, self.output_norm)


@dataclass(frozen=True, slots=True)
class Layer(Generic[Matrix]):
    mixer: Mixer
    mixing: ResidualBlock[Matrix]
    feed_forward: ResidualBlock[Matrix] | None  # Beside experts, it is the shared expert.
    experts: Experts[Matrix] | None = None
    rotated: bool = True

    def update_cache(
        self, ops: Operations[Rows, Matrix], hidden: Rows, angles: Mapping[str, Rows]
    ) -> Rows:
        """Returns attention's queries, or a recurrent mixer's output."""
        mixer, block = self.mixer, self.mixing
        x = ops.norm_linear(hidden, block.norm, block.input)
        if isinstance(mixer, Attention):
            own_angles = angles.get(mixer.component) if self.rotated else None
            return ops.rotate_and_store(x, own_angles, mixer)
        if isinstance(mixer, Mamba):
            return ops.scan(x, mixer)
        assert block.gates is not None
        return ops.delta_rule(x, ops.norm_linear(hidden, block.norm, block.gates), mixer)

    def add_mixer(self, ops: Operations[Rows, Matrix], hidden: Rows, x: Rows) -> Rows:
        if isinstance(self.mixer, Attention):
            x = self.mixing.gated(ops, hidden, ops.attend(x, self.mixer))
        return self.mixing.add_to_residual(ops, hidden, x)

    def add_feed_forward(
        self, ops: Operations[Rows, Matrix], hidden: Rows, activation: Literal["silu", "gelu"]
    ) -> Rows:
        block = self.feed_forward
        if block is None:
            return self._add_experts(ops, hidden)
        norm_glu = ops.norm_swiglu if activation == "silu" else ops.norm_geglu
        # The shared expert reads `hidden` before the routed ones overwrite it.
        x = block.gated(ops, hidden, norm_glu(hidden, block.norm, block.input))
        return block.add_to_residual(ops, self._add_experts(ops, hidden), x)

    def _add_experts(self, ops: Operations[Rows, Matrix], hidden: Rows) -> Rows:
        return hidden if self.experts is None else ops.add_experts(hidden, self.experts)


@dataclass(frozen=True, slots=True)
class Decoder(Generic[Matrix]):
    embedding: Matrix
    embedding_scale: float
    frequencies: Mapping[str, Tensor]  # By component
    activation: Literal["silu", "gelu"]
    layers: Sequence[Layer[Matrix]]
    final_norm: Norm
    head: Matrix

    def forward(self, ops: Operations[Rows, Matrix]) -> Rows:
        hidden = ops.embed(self.embedding, self.embedding_scale)
        angles = {component: ops.angles(each) for component, each in self.frequencies.items()}
        for layer in self.layers:
            x = layer.update_cache(ops, hidden, angles)
            if layer is self.layers[-1]:
                # Every row is in the cache by now, so the rest serves only the logits.
                hidden, x = ops.keep_sampled(hidden, x)
            hidden = layer.add_mixer(ops, hidden, x)
            hidden = layer.add_feed_forward(ops, hidden, self.activation)
        return ops.norm_linear(hidden, self.final_norm, self.head)
