"""Launch the kernels of a recurrent layer: the convolution, either recurrence, and the norm."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ace_kernels.gpu import delta_rule, state_space
from ace_kernels.gpu.matrices import BLOCK, whole_row
from ace_kernels.interface import Mamba, Recurrent
from ace_kernels.pools import StatePool

SCANNED_DIMS = 32


def recur(
    projected: Tensor,
    scalars: Tensor,
    layer: Recurrent,
    pool: StatePool,
    metadata: Mapping[Hashable, Tensor],
) -> Tensor:
    """`scalars` holds the time steps. For Mamba, that is `projected` again."""
    shape, rows = pool.shape, len(projected)
    states, stride = pool.storage[:, layer.layer], pool.storage.stride(0)
    widths = {"WIDTH": shape.projected, "INNER": shape.inner}

    source = (projected, states[:, shape.inner * shape.state_dim :], metadata["spans"], stride)
    sizes = widths | {"CHANNELS": shape.channels, "TAPS": shape.taps, "BLOCK": BLOCK}
    convolved, blocks = projected.new_empty(rows, shape.channels), cdiv(shape.channels, BLOCK)
    state_space.convolve[rows, blocks](
        *source, metadata["sequences"], layer.taps, layer.conv_bias, convolved, **sizes
    )
    state_space.save_history[len(metadata["spans"]), blocks](*source, **sizes)

    # With more rows in a block, the delta rule would run out of registers.
    kernel, vectors, long_rows = delta_rule.delta_rule, [layer.dt_bias, layer.decay], 16
    if isinstance(layer, Mamba):
        kernel, vectors, long_rows = state_space.scan, [*vectors, layer.skip], 32
    scanned = projected.new_empty(rows, shape.inner, dtype=torch.float32)
    for spans, block_rows in ((metadata["long spans"], long_rows), (metadata["short spans"], 1)):
        if len(spans):
            kernel[len(spans), shape.heads, cdiv(shape.head_dim, SCANNED_DIMS)](
                *(scalars, convolved, states, spans, stride, *vectors, scanned),
                *(shape.heads, shape.head_dim, shape.groups, shape.state_dim),
                BLOCK_DIM=SCANNED_DIMS,
                BLOCK_STATE=max(16, next_power_of_2(shape.state_dim)),
                BLOCK_ROWS=block_rows,
            )

    parts = shape.heads if shape.delta_rule else shape.groups
    output, size = projected.new_empty(rows, shape.inner), shape.inner // parts
    state_space.gated_norm[rows, parts](
        *(scanned, projected, layer.norm.weight, output, layer.norm.epsilon),
        **widths,
        GATE_FIRST=not shape.delta_rule,
        SIZE=size,
        **whole_row(size),
    )
    return output
