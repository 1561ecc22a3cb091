"""Compressed and sparse attention in plain torch, as DeepSeek V4 has it.

The window pool holds each recent token's key, and its inputs to the compressors. So a group can
be finished from any position at which the window is kept.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ace_kernels.batch import PAGE_TOKENS, Batch, Chunk
from ace_kernels.interface import CompressedAttention, Compressor
from ace_kernels.pools import Pools
from ace_kernels.shapes import WINDOW, compressed

BLOCK_ROWS = 128  # Rows whose scores are held at once.


def compress(
    batch: Batch, pools: Pools, inputs: Tensor, compressor: Compressor, frequencies: Tensor
) -> None:
    ratio, recent = compressor.ratio, pools[WINDOW].part(compressor.part)
    recent[batch.slots(WINDOW)] = inputs
    for chunk in batch.chunks:
        groups = torch.arange(chunk.start // ratio, chunk.end // ratio)
        if not len(groups):
            continue
        positions = groups[:, None] * ratio + torch.arange(ratio)
        values, gates = recent[_window_slots(chunk, positions)].chunk(2, dim=-1)
        gates = gates + compressor.position_bias
        if compressor.overlaps:
            earlier = _window_slots(chunk, (positions - ratio).clamp(min=0))
            earlier_values, earlier_gates = recent[earlier].chunk(2, dim=-1)
            earlier_gates = earlier_gates + compressor.position_bias
            earlier_gates[groups == 0] = -torch.inf
            half = values.shape[-1] // 2
            values = torch.cat([earlier_values[..., :half], values[..., half:]], dim=1)
            gates = torch.cat([earlier_gates[..., :half], gates[..., half:]], dim=1)
        pooled, norm = (values * gates.softmax(dim=1)).sum(dim=1), compressor.norm
        normed = functional.rms_norm(pooled, pooled.shape[-1:], norm.weight, norm.epsilon)
        vectors, slots = _vectors(pools, chunk, compressor)
        vectors[slots[groups]] = _rotate(normed, groups * ratio, frequencies)


def attend(
    batch: Batch,
    pools: Pools,
    queries: Tensor,
    keys: Tensor,
    layer: CompressedAttention,
    index: Tensor | None,
) -> Tensor:
    positions, recent = torch.from_numpy(batch.positions), pools[WINDOW].part(layer.part)
    recent[batch.slots(WINDOW)] = _rotate(keys, positions, layer.frequencies)
    queries = _rotate(queries, positions, layer.frequencies) * queries.shape[-1] ** -0.5
    output = torch.empty_like(queries)
    for chunk, rows in _blocks(batch):
        own = positions[rows]
        seen = torch.arange(max(int(own[0]) - layer.window + 1, 0), int(own[-1]) + 1)
        ages = own[:, None] - seen
        vectors = recent[_window_slots(chunk, seen)]
        visible = ((ages >= 0) & (ages < layer.window)).to(vectors.device)
        if layer.compressor:
            groups, whole = _whole_groups(pools, chunk, layer.compressor, own)
            if index is not None:
                whole &= _selected(pools, chunk, layer, index[rows], own)
            vectors, visible = torch.cat([vectors, groups]), torch.cat([visible, whole], dim=1)
        scores = (queries[rows] @ vectors.T).masked_fill(~visible[:, None], -torch.inf)
        sinks = layer.sinks.expand(len(scores), -1)[..., None]
        output[rows] = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1] @ vectors
    return _rotate(output, -positions, layer.frequencies)  # The values were rotated, as keys.


def _selected(
    pools: Pools, chunk: Chunk, layer: CompressedAttention, index: Tensor, positions: Tensor
) -> Tensor:
    """A mask of the groups that the indexer scores highest. Of equals, the earlier ones win."""
    assert layer.indexer is not None
    keys, whole = _whole_groups(pools, chunk, layer.indexer, positions)
    queries, weights = _rotate(index[..., :-1], positions, layer.frequencies), index[..., -1:]
    scores = ((queries @ keys.T).relu() * weights).sum(dim=1).masked_fill(~whole, -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : layer.selected]
    return torch.zeros_like(whole).scatter_(1, best, True)


def _whole_groups(
    pools: Pools, chunk: Chunk, compressor: Compressor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The vectors of the groups so far, and a mask of those that are whole at each position."""
    counts = (positions + 1) // compressor.ratio
    groups, (vectors, slots) = torch.arange(int(counts[-1])), _vectors(pools, chunk, compressor)
    return vectors[slots[groups]], (groups < counts[:, None]).to(vectors.device)


def _vectors(pools: Pools, chunk: Chunk, compressor: Compressor) -> tuple[Tensor, Tensor]:
    """A compressor's part of its pool, and the slot of each of the chunk's groups."""
    if chunk.groups is None:
        raise ValueError("This model has compressed attention, so its chunks need group slots.")
    component = compressed(compressor.ratio)
    slots = torch.from_numpy(np.array(chunk.groups[component], np.int64))
    return pools[component].part(compressor.part), slots


def _window_slots(chunk: Chunk, positions: Tensor) -> Tensor:
    pages = torch.from_numpy(np.array(chunk.table(WINDOW), np.int64))
    return pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


def _blocks(batch: Batch) -> Iterator[tuple[Chunk, slice]]:
    for chunk, (first, end) in zip(batch.chunks, pairwise(batch.sequence_bounds()), strict=True):
        for start in range(first, end, BLOCK_ROWS):
            yield chunk, slice(start, min(start + BLOCK_ROWS, end))


def _rotate(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """Rotates adjacent pairs at the end of each vector. `x` is [positions, …, size]."""
    angles = torch.outer(positions.to(frequencies), frequencies)
    angles = angles.view(len(x), *[1] * (x.dim() - 2), len(frequencies))
    plain, paired = x.tensor_split([-2 * len(frequencies)], dim=-1)
    even, odd, cos, sin = paired[..., 0::2], paired[..., 1::2], angles.cos(), angles.sin()
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([plain, rotated.flatten(-2)], dim=-1)
