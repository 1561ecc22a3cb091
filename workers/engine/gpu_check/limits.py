"""The card's limits, and the least time in which they allow a model's step to run."""

from dataclasses import dataclass
from functools import partial

import torch

from workers.engine.gpu_check.rig import Formats, Rig, Rows

COLUMNS = ("A copy, TB/s read and written", "A plain multiply, TFLOP/s")
BYTES_A_SECOND, FLOPS_A_SECOND = "bytes a second", "flops a second"


def rows(rig: Rig) -> Rows:
    side = rig.sizes.square
    square = torch.randn(side, side, dtype=rig.dtype, device=rig.device)
    source = square.repeat(16, 1)
    copy = rig.seconds(partial(torch.empty_like(source).copy_, source))
    multiply = rig.seconds(partial(torch.mm, square, square.T))
    bandwidth, flops = 2 * source.nbytes / copy, 2 * side**3 / multiply
    rig.figures.update({BYTES_A_SECOND: bandwidth, FLOPS_A_SECOND: flops})
    yield f"{bandwidth / 1e12:.2f}", f"{flops / 1e12:,.0f}"


@dataclass(frozen=True, slots=True)
class Work:
    """What one step must do at least."""

    rows: int
    sampled: int
    read_tokens: float  # Whose KV is read. A shared token counts once.
    pairs: float  # Of a row and a token that it attends to.


def least_seconds(rig: Rig, formats: Formats, work: Work) -> float:
    """The longer of moving the step's bytes and doing its arithmetic, for a dense model."""
    config, shape, size = rig.timed, rig.timed.attention(), rig.dtype.itemsize
    head = config.vocab_size * config.hidden_size
    tables = head * (1 if config.tied_embeddings else 2)
    layers = config.weight_bytes("bfloat16", "none", "cuda") // 2 - tables
    is_fp8 = formats.weights == "fp8"
    token = 2 * shape.layers * shape.kv_heads * shape.head_dim
    moved = layers * (1 if is_fp8 else size) + head * size
    moved_kv = work.read_tokens * token * (1 if formats.kv_dtype == "fp8" else size)
    # A card that has FP8 multiplies it twice as fast.
    speedup = 2 if is_fp8 and rig.setting(config).has_fp8 else 1
    flops = 2 * (work.rows * layers / speedup + work.sampled * head)
    flops += 4 * work.pairs * shape.layers * shape.heads * shape.head_dim
    return max(
        (moved + moved_kv) / rig.figures[BYTES_A_SECOND], flops / rig.figures[FLOPS_A_SECOND]
    )
