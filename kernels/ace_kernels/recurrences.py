"""The reference's two recurrences, each unrolled over a block of tokens into matrix products.

Both update `state`, which is [heads, head_dim, state_dim] and then [taps - 1, channels].
"""

import torch
from torch import Tensor
from torch.nn import functional

from ace_kernels.interface import DeltaNet, Mamba, Recurrent
from ace_kernels.shapes import StateShape

UNIT_EPSILON = 1e-6  # Added to the squared length of a key or a query.


def mamba(layer: Mamba, shape: StateShape, projected: Tensor, state: Tensor) -> Tensor:
    gate, channels, step = projected.tensor_split([shape.inner, -shape.heads], dim=1)
    x, b, c = _convolve(layer, shape, channels, state)
    dt = functional.softplus(step + layer.dt_bias)
    kept, carried = _decays(dt * layer.decay)
    y = _write_and_read(_matrices(shape, state), x * dt[..., None], b, c, kept, carried)
    y += layer.skip[:, None] * x
    return _norm_parts(y.flatten(1) * functional.silu(gate), layer, shape.groups)


def delta_net(layer: DeltaNet, shape: StateShape, projected: Tensor, state: Tensor) -> Tensor:
    widths = [shape.inner, shape.channels, shape.heads, shape.heads]
    gate, channels, step, beta = torch.split(projected, widths, dim=1)
    values, keys, queries = _convolve(layer, shape, channels, state)
    keys, queries = _unit(keys), _unit(queries) * shape.state_dim**-0.5
    kept, carried = _decays(functional.softplus(step + layer.dt_bias) * layer.decay)
    matrices, beta = _matrices(shape, state), beta.sigmoid().T[..., None]

    # A token writes what the state lacks for its key, which depends on the block's earlier writes.
    recalled = torch.einsum("thn,hpn->htp", keys, matrices) * carried[..., None]
    overlaps = beta * kept * torch.einsum("thn,shn->hts", keys, keys)
    written = torch.linalg.solve_triangular(
        overlaps, beta * (values.transpose(0, 1) - recalled), upper=False, unitriangular=True
    )
    y = _write_and_read(matrices, written.transpose(0, 1), keys, queries, kept, carried)
    return _norm_parts(y.flatten(1), layer, shape.heads) * functional.silu(gate)


def _matrices(shape: StateShape, state: Tensor) -> Tensor:
    return state[: shape.inner * shape.state_dim].view(shape.heads, shape.head_dim, -1)


def _convolve(
    layer: Recurrent, shape: StateShape, channels: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """x, B and C, each as [tokens, heads, size]."""
    rows = len(channels)
    history = state[shape.inner * shape.state_dim :].view(shape.taps - 1, shape.channels)
    inputs = torch.cat([history, channels])
    history.copy_(inputs[rows:])
    convolved = (inputs.unfold(0, shape.taps, 1) * layer.taps.T).sum(-1) + layer.conv_bias
    x, shared = functional.silu(convolved).tensor_split([shape.inner], dim=1)
    shared = shared.view(rows, 2, shape.groups, shape.state_dim)
    b, c = shared.repeat_interleave(shape.heads // shape.groups, dim=2).unbind(1)
    return x.view(rows, shape.heads, shape.head_dim), b, c


def _decays(log_rates: Tensor) -> tuple[Tensor, Tensor]:
    """How much remains in head h at token t: of token s, [h, t, s]; of the first state, [h, t]."""
    totals = log_rates.double().cumsum(0).T  # Large sums are subtracted below.
    return (totals[:, :, None] - totals[:, None]).float().exp().tril(), totals.float().exp()


def _write_and_read(
    matrices: Tensor, x: Tensor, b: Tensor, c: Tensor, kept: Tensor, carried: Tensor
) -> Tensor:
    """Adds each token's outer(x, B) to the decaying state, and returns each token's state @ C."""
    y = torch.einsum("hts,shp->thp", kept * torch.einsum("thn,shn->hts", c, b), x)
    y += torch.einsum("thn,hpn->thp", c, matrices) * carried.T[..., None]
    matrices *= carried[:, -1, None, None]
    matrices += torch.einsum("shp,shn->hpn", x * kept[:, -1].T[..., None], b)
    return y


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + UNIT_EPSILON).rsqrt()


def _norm_parts(x: Tensor, layer: Recurrent, parts: int) -> Tensor:
    split = x.reshape(len(x), parts, -1)
    normed = functional.rms_norm(split, split.shape[-1:], eps=layer.norm.epsilon)
    return normed.flatten(1) * layer.norm.weight
