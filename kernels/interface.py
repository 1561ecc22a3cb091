"""The one signature of each operation, which every back end implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from kernels.batch import Batch

Rows = TypeVar("Rows")  # Activations, one row per token, in a form that the back end chooses.
Matrix = TypeVar("Matrix")  # Weights and bias, packed as the back end reads them fastest.
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)


@dataclass(frozen=True, slots=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMS norm."""

    weight: Tensor  # float32, on the back end's device
    epsilon: float


@dataclass(frozen=True, slots=True)
class KVPool:
    """Keys and values in pages. What lies past a sequence's end never affects a result."""

    shape: AttentionShape
    storage: Tensor  # [pages, layers, kv_heads, ...]; the inner layout is the back end's.

    @property
    def pages(self) -> int:
        return self.storage.shape[0]

    def copy_page(self, source: int, target: int) -> None:
        self.storage[target] = self.storage[source]


class Operations(Protocol[Rows, Matrix_contra]):
    """The fused operations of one step, over that step's batch and pool."""

    def embed(self, table: Matrix_contra) -> Rows:
        """Each token's row of the table."""

    def angles(self, frequencies: Tensor) -> Rows:
        """The cosines, then the sines, of each position times the frequencies."""

    def norm_linear(self, x: Rows, norm: Norm, matrix: Matrix_contra) -> Rows:
        """`linear(norm(x))`."""

    def norm_swiglu(self, x: Rows, norm: Norm, gate_up: Matrix_contra) -> Rows:
        """`silu(gate(norm(x))) * up(norm(x))`, for a matrix packed with `gated=True`."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix_contra) -> Rows:
        """`residual + linear(x)`. It may overwrite `residual`."""

    def rotate_and_store(self, qkv: Rows, angles: Rows, layer: int) -> Rows:
        """Rotate queries and keys, write keys and values to the pool, and return the queries."""

    def attend(self, queries: Rows, layer: int) -> Rows:
        """Causal attention over the pool's pages, for prefill and decode rows alike."""

    def keep_sampled(self, *activations: Rows) -> list[Rows]:
        """Drop the rows whose logits are not wanted, here and for the rest of the step."""


Step = Callable[[Batch, KVPool], Tensor]


class Backend(Protocol[Rows, Matrix]):
    """Where weights and KV live, and what runs the operations."""

    description: str
    device: str

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copy in an [outputs, inputs] weight. A gated one is the gate stacked on the up matrix."""

    def new_pool(self, shape: AttentionShape, pages: int) -> KVPool:
        """Reserve a pool. Host memory is committed only as pages are written."""

    def compile(self, forward: Callable[[Operations[Rows, Matrix]], Rows]) -> Step:
        """Turn a model into a function that returns its last activations as new float32 rows.

        `forward` must call the same operations every time: a back end may record it just once.
        """
