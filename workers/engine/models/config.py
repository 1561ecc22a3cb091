"""What a model is made of, and how much memory it will need, known before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import ace_kernels
from ace_kernels import FULL, STATE, WINDOW, AttentionShape, DType, Shapes, StateShape
from ace_kernels.quantization import KVDType, Quantization
from ace_kernels.selection import auto_is_float16
from ace_kernels.shapes import LatentShape
from workers.engine.models.errors import ModelError
from workers.engine.models.fp8 import Fp8Scaling
from workers.engine.models.rope import Rope


@dataclass(frozen=True, slots=True)
class ExpertsConfig:
    count: int
    chosen: int  # For each token.
    size: int  # The intermediate size of one.
    shared_size: int = 0  # That of the expert that every token goes through, if there is one.
    renormalized: bool = True
    dense_layers: frozenset[int] = frozenset()  # These have a plain MLP instead.


@dataclass(frozen=True, slots=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    max_model_len: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[str, ...]  # The cache component of each layer.
    shapes: Shapes  # By component. "full" is always there, if need be with no layers.
    ropes: Mapping[str, Rope]  # By component. Attention that has none is not rotated.
    norm_epsilon: float
    tied_embeddings: bool
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # A norm's gain is its stored weight plus this.
    overflows_float16: bool = False
    fp8: Fp8Scaling | None = None  # Set for a checkpoint that was published in FP8.
    experts: ExpertsConfig | None = None
    gated_attention: bool = False  # Whether a sigmoid gate scales attention's output.
    unrotated_layers: frozenset[int] = frozenset()

    rare_operations: ClassVar[frozenset[str]] = frozenset()  # Those that a back end may lack.

    @property
    def window(self) -> int | None:
        shape = self.shapes.get(WINDOW)
        return shape.window if isinstance(shape, AttentionShape | LatentShape) else None

    @property
    def ratios(self) -> dict[str, int]:
        """By compressed component: the tokens that one slot stands for."""
        latent = ((n, each) for n, each in self.shapes.items() if isinstance(each, LatentShape))
        return {name: shape.ratio for name, shape in latent if shape.ratio > 1}

    @property
    def state(self) -> StateShape:
        shape = self.shapes[STATE]
        assert isinstance(shape, StateShape)
        return shape

    def attention(self, component: str = FULL) -> AttentionShape:
        shape = self.shapes[component]
        assert isinstance(shape, AttentionShape)
        return shape

    def experts_in(self, layer: int) -> ExpertsConfig | None:
        return None if self.experts and layer in self.experts.dense_layers else self.experts

    def with_layers(self, layers: tuple[str, ...]) -> "ModelConfig":
        shapes = {
            name: replace(each, layers=layers.count(name))
            for name, each in self.shapes.items()
            if not isinstance(each, LatentShape)
        }
        return replace(self, layers=layers, shapes=shapes)

    def safe_dtype(self, dtype: DType, device: str | None) -> DType:
        """Keeps `auto` from choosing a format that this model's activations overflow."""
        overflows = dtype == "auto" and self.overflows_float16 and auto_is_float16(device)
        return "float32" if overflows else dtype

    def matrix_format(self, quantization: Quantization) -> Quantization:
        """The format of the layers' matrices, when `quantization` is asked for."""
        if self.fp8 and quantization not in ("none", "fp8"):
            raise ModelError(
                f"This checkpoint is already FP8, and {quantization} would round it twice; "
                "set --quantization to none, or use its 16-bit original."
            )
        return "fp8" if self.fp8 else quantization

    def slot_bytes(
        self, dtype: DType, device: str | None = None, kv_dtype: KVDType = "auto"
    ) -> dict[str, int]:
        """By component: the size of one token's KV, or of one state checkpoint."""
        return {
            name: ace_kernels.slot_bytes(each, dtype, device, kv_dtype)
            for name, each in self.shapes.items()
        }

    def weight_bytes(
        self,
        dtype: DType,
        quantization: Quantization = "none",
        device: str | None = None,
        kv_dtype: KVDType = "auto",
    ) -> int:
        """The size of the loaded matrices. Norms, biases and gates add well under 1%."""
        hidden = self.hidden_size
        columns = 0
        for experts in map(self.experts_in, range(len(self.layers))):
            if experts is None:
                columns += 3 * self.intermediate_size
            else:
                columns += experts.count * (3 * experts.size + 1) + 3 * experts.shared_size
        for shape in self.shapes.values():
            if isinstance(shape, StateShape):
                columns += shape.layers * (shape.projected + shape.inner)
            elif isinstance(shape, AttentionShape):
                heads = (3 if self.gated_attention else 2) * shape.heads + 2 * shape.kv_heads
                columns += shape.layers * heads * shape.head_dim
        table = self.vocab_size * (1 if self.tied_embeddings else 2)
        parts = (columns, self.matrix_format(quantization)), (table, for_vocabulary(quantization))
        return sum(
            ace_kernels.matrix_bytes(rows, hidden, dtype, kind, device, kv_dtype)
            for rows, kind in parts
        )


def for_vocabulary(quantization: Quantization) -> Quantization:
    """Coarse values cost the embedding and the head more quality than any other matrix."""
    if quantization == "fp8":
        return "none"  # As in published checkpoints.
    return "int8" if quantization == "mxfp4" else quantization
