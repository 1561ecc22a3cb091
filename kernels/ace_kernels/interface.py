"""The one signature of each operation, which every back end implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, TypeVar

from torch import Tensor

from ace_kernels.batch import Batch
from ace_kernels.pools import KVPool, Pools, StatePool
from ace_kernels.quantization import Quantization, Weight
from ace_kernels.shapes import AttentionShape, StateShape

Rows = TypeVar("Rows")  # Activations, one row per token, in a layout that the back end chooses.
Matrix = TypeVar("Matrix")  # Weights and bias, packed as the back end reads them fastest.
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)
Matrix_co = TypeVar("Matrix_co", covariant=True)

# The tensors in the following classes are float32, contiguous, and on the back end's device.


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMS norm."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Attention:
    """One attention layer."""

    component: str  # The pool that holds its KV: "full" or "window".
    layer: int  # Its index in that pool.
    scale: float  # The factor of the scores before the softmax.
    head_norms: tuple[Norm, Norm] | None = None  # For each query head and each key head.


@dataclass(frozen=True, slots=True)
class Recurrent:
    """What a layer has with either kind of recurrent state."""

    layer: int  # Its index in the state pool.
    taps: Tensor  # [taps, channels]; the last one weighs the current token.
    conv_bias: Tensor  # [channels]
    dt_bias: Tensor  # [heads]
    decay: Tensor  # [heads] A, which is negative.
    norm: Norm  # [inner]


@dataclass(frozen=True, slots=True)
class Mamba(Recurrent):
    """One Mamba-2 layer. Its norm is over each group's part alone."""

    skip: Tensor  # [heads] D


@dataclass(frozen=True, slots=True)
class DeltaNet(Recurrent):
    """One Gated DeltaNet layer. Its norm is over each head alone."""


@dataclass(frozen=True, slots=True)
class Experts(Generic[Matrix_co]):
    """A mixture of SwiGLU experts, none of which has a bias."""

    norm: Norm
    router: Matrix_co
    gate_up: Matrix_co  # From `Backend.stack`, as is the next.
    down: Matrix_co
    chosen: int  # How many experts each token goes to.
    renormalized: bool  # Whether the softmax is over the chosen experts, rather than over all.


@dataclass(frozen=True, slots=True)
class Compressor:
    """Pools each group of `ratio` tokens into one vector, by a softmax for each channel."""

    part: str  # Its name in the compressed pool, and that of its tokens' inputs in the window pool.
    ratio: int
    overlaps: bool  # If so, inputs are twice as wide, and their first half goes to the next group.
    position_bias: Tensor  # [ratio, an input's width], added to the gates
    norm: Norm


@dataclass(frozen=True, slots=True)
class CompressedAttention:
    """All heads attend to the same vectors, which are keys and values at once."""

    part: str  # The name of its recent tokens' vectors in the window pool.
    window: int
    sinks: Tensor  # [heads] A logit that takes part in each softmax, and brings no value.
    frequencies: Tensor  # They rotate adjacent pairs at the end of a head.
    compressor: Compressor | None = None
    indexer: Compressor | None = None  # Its vectors choose `selected` of the compressor's.
    selected: int = 0


class Operations(Protocol[Rows, Matrix_contra]):
    """The fused operations of one step, over that step's batch and pools."""

    def embed(self, table: Matrix_contra, scale: float = 1.0) -> Rows:
        """Each token's row of the table, times `scale`."""

    def angles(self, frequencies: Tensor) -> Rows:
        """The cosines, then the sines, of each position times the frequencies."""

    def norm_linear(self, x: Rows, norm: Norm, matrix: Matrix_contra) -> Rows:
        """`linear(norm(x))`."""

    def norm_swiglu(self, x: Rows, norm: Norm, gate_up: Matrix_contra) -> Rows:
        """`silu(gate(norm(x))) * up(norm(x))`, for a matrix packed with `gated=True`."""

    def norm_geglu(self, x: Rows, norm: Norm, gate_up: Matrix_contra) -> Rows:
        """As `norm_swiglu` with GELU, in its tanh approximation."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix_contra) -> Rows:
        """`residual + linear(x)`. It may overwrite `residual`."""

    def add_normed_linear(self, residual: Rows, x: Rows, matrix: Matrix_contra, norm: Norm) -> Rows:
        """`residual + norm(linear(x))`. It may overwrite `residual`."""

    def add_experts(self, residual: Rows, experts: Experts[Matrix_contra]) -> Rows:
        """`residual + sum(share * expert(norm(residual)))`. It may overwrite `residual`.

        The sum is over the experts with the router's highest logits, whose softmax are the shares.
        """

    def sigmoid_gate(self, x: Rows, gate: Rows) -> Rows:
        """`x * sigmoid(gate)`, for a gate as wide as `x` or one wide. It may overwrite `x`."""

    def rotate_and_store(self, qkv: Rows, angles: Rows | None, attention: Attention) -> Rows:
        """Norm, then rotate, queries and keys; store keys and values; return the queries."""

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        """Causal attention over the pool's pages, for prefill and decode rows alike."""

    def scan(self, projected: Rows, mamba: Mamba) -> Rows:
        """A Mamba-2 layer between its two projections. It must come before `keep_sampled`.

        Token by token and for each head, from the state slot read to the slot written:

            x, B, C = silu(convolution(channels))
            dt = softplus(dt + dt_bias)
            state = exp(dt * decay) * state + dt * outer(x, B)
            output = norm((state @ C + skip * x) * silu(gate))
        """

    def delta_rule(self, projected: Rows, scalars: Rows, layer: DeltaNet) -> Rows:
        """As `scan`, for a Gated DeltaNet layer. `scalars` has the heads' dt, then their beta.

        Token by token and for each head:

            v, k, q = silu(convolution(channels)), with k and q then of unit length
            state *= exp(softplus(dt + dt_bias) * decay)
            state += sigmoid(beta) * outer(v - state @ k, k)
            output = norm(state @ q / sqrt(state_dim)) * silu(gate)
        """

    def keep_sampled(self, *activations: Rows) -> list[Rows]:
        """Drop the rows whose logits are not wanted, here and for the rest of the step."""


class CompressedOperations(Operations[Tensor, Matrix_contra], Protocol):
    """What compressed attention needs besides. Its models do their other arithmetic in torch."""

    def token_ids(self) -> Tensor: ...

    def compress(self, inputs: Tensor, compressor: Compressor, frequencies: Tensor) -> None:
        """Store each token's values and gates, and the vector of each group that is now whole."""

    def attend_compressed(
        self, queries: Tensor, keys: Tensor, layer: CompressedAttention, index: Tensor | None
    ) -> Tensor:
        """Rotate and store `keys`, then attend to the window and to the whole groups so far.

        `index` is [rows, heads, size + 1]: each of the indexer's queries, and then its weight.
        """


COMPRESSED_OPERATIONS = frozenset({"token_ids", "compress", "attend_compressed"})

# A model's forward pass, as `Backend.compile` returns it.
CompiledModel = Callable[[Batch, Pools], Tensor]


class Backend(Protocol[Rows, Matrix]):
    """Where weights and pools live, and what runs the operations."""

    description: str
    format: str  # Equal between two back ends only if each can use the slots that the other wrote.
    device: str
    lacks: ClassVar[frozenset[str]]  # Operations. It is passed over for a model that needs one.

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        quantization: Quantization = "none",
    ) -> Matrix:
        """Copy in an [outputs, inputs] weight. A gated one is the gate stacked on the up matrix.

        A weight that is quantized already keeps its format, whatever `quantization` says.
        """

    def stack(self, matrices: Sequence[Matrix]) -> Matrix:
        """Join a matrix of each expert, all of one shape."""

    def new_pool(self, shape: AttentionShape, pages: int) -> KVPool:
        """Reserve a pool. Host memory is committed only as pages are written."""

    def new_state_pool(self, shape: StateShape, slots: int) -> StatePool:
        """Reserve a pool of recurrent states."""

    def compile(self, forward: Callable[[Operations[Rows, Matrix]], Rows]) -> CompiledModel:
        """Turn a model into a function that returns its last activations as new float32 rows.

        `forward` must call the same operations every time: a back end may record it just once.
        """
