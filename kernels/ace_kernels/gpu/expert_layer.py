"""Launch the kernels of a mixture of experts. Nothing is sorted, or read back to the host."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ace_kernels.gpu.experts import add_outputs, choose, multiply_by_expert
from ace_kernels.gpu.matrices import BLOCK, DenseMatrix, Matrix, format_arguments
from ace_kernels.interface import Experts

FEW_ROWS = 24  # For each expert. Up to here a multiply is bound by memory, and takes short tiles.


def add_experts(residual: Tensor, normed: Tensor, experts: Experts[Matrix]) -> Tensor:
    logits = experts.router(normed)
    (rows, count), chosen, width = logits.shape, experts.chosen, residual.shape[1]
    counts = logits.new_zeros(count, dtype=torch.int32)
    pairs = logits.new_empty(count, rows, dtype=torch.int32)
    shares = logits.new_empty(rows, chosen, dtype=torch.float32)
    choose[rows,](
        *(logits, counts, pairs, shares, rows),
        EXPERTS=count,
        CHOSEN=chosen,
        RENORMALIZED=experts.renormalized,
        BLOCK_EXPERTS=next_power_of_2(count),
        BLOCK_CHOSEN=next_power_of_2(chosen),
        num_warps=1,
    )
    activated = _multiply(normed, experts.gate_up, counts, pairs, chosen, gated=True)
    outputs = _multiply(activated, experts.down, counts, pairs, chosen, gated=False)
    add_outputs[rows, cdiv(width, BLOCK)](outputs, shares, residual, chosen, width, BLOCK)
    return residual


def _multiply(
    x: Tensor, stack: Matrix, counts: Tensor, pairs: Tensor, chosen: int, *, gated: bool
) -> Tensor:
    """A row of the result for each pair. `x` has one for each row if gated, or else each pair."""
    (count, rows), pair_count = pairs.shape, pairs.shape[1] * chosen
    form: dict[str, str | int]
    if isinstance(stack, DenseMatrix):
        values, scales = stack.weight, None
        form = {"FORMAT": "none", "SPAN_GROUPS": 1, "INPUTS": x.shape[1]}
    else:
        values, scales = stack.weight.values, stack.weight.scales
        form = format_arguments(stack.weight)
    outputs = len(values) // count // (2 if gated else 1)
    output = x.new_empty(pair_count, outputs)
    few = pair_count <= FEW_ROWS * count or x.dtype == torch.float32
    block_rows, block_outputs, warps = (16, 32, 4) if few else (64, 64, 8)
    # Each expert that is used may have one tile that is not full.
    tiles = pair_count // block_rows + min(count, pair_count)
    multiply_by_expert[cdiv(outputs, block_outputs), min(tiles, pair_count)](
        *(x, values, scales, output, counts, pairs, rows),
        **form,
        GATED=gated,
        CHOSEN=chosen,
        EXPERTS=count,
        OUTPUTS=outputs,
        BLOCK_EXPERTS=next_power_of_2(count),
        BLOCK_ROWS=block_rows,
        BLOCK_OUTPUTS=block_outputs,
        BLOCK_GROUPS=4 if few and x.dtype != torch.float32 else 2,
        num_warps=warps,
        maxnreg=255,  # Left to itself, ptxas may choose fewer and spill.
    )
    return output
