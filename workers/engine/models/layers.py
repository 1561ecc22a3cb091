"""The layers that every family is built from, over the fused operations of `ace_kernels`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from torch import Tensor

from ace_kernels.interface import Attention, Mamba, Matrix, Norm, Operations, Rows


@dataclass(frozen=True, slots=True)
class ResidualBlock(Generic[Matrix]):
    """The norms and projections around attention, Mamba or the MLP."""

    norm: Norm
    input: Matrix
    output: Matrix
    output_norm: Norm | None = None

    def add_to_residual(self, ops: Operations[Rows, Matrix], hidden: Rows, x: Rows) -> Rows:
        if self.output_norm is None:
            return ops.add_linear(hidden, x, self.output)
        return ops.add_normed_linear(hidden, x, self.output, self.output_norm)


@dataclass(frozen=True, slots=True)
class Layer(Generic[Matrix]):
    mixer: Attention | Mamba
    mixing: ResidualBlock[Matrix]
    feed_forward: ResidualBlock[Matrix]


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
        norm_glu = ops.norm_swiglu if self.activation == "silu" else ops.norm_geglu
        for layer in self.layers:
            mixer, mixing, feed_forward = layer.mixer, layer.mixing, layer.feed_forward
            x = ops.norm_linear(hidden, mixing.norm, mixing.input)
            if isinstance(mixer, Mamba):
                x = ops.scan(x, mixer)
            else:
                x = ops.rotate_and_store(x, angles.get(mixer.component), mixer)
            if layer is self.layers[-1]:
                # Every row is in the cache by now, so the rest serves only the logits.
                hidden, x = ops.keep_sampled(hidden, x)
            if isinstance(mixer, Attention):
                x = ops.attend(x, mixer)
            hidden = mixing.add_to_residual(ops, hidden, x)
            x = norm_glu(hidden, feed_forward.norm, feed_forward.input)
            hidden = feed_forward.add_to_residual(ops, hidden, x)
        return ops.norm_linear(hidden, self.final_norm, self.head)
