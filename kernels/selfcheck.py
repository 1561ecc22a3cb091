"""Hold a back end to the reference on one small random layer, before trusting it with a model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernels.batch import Batch, Chunk
from kernels.interface import AttentionShape, Backend, Norm, Operations
from kernels.reference import ReferenceBackend

SHAPE = AttentionShape(layers=1, heads=6, kv_heads=2, head_dim=40)
VOCABULARY, HIDDEN, INNER = 50, 72, 100


def error_against_reference(backend: Backend[Any, Any]) -> float:
    """The largest error in a row, relative to that row's size. It is NaN if any output is."""
    expected, actual = _run_layer(ReferenceBackend()), _run_layer(backend)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _run_layer(backend: Backend[Any, Any]) -> Tensor:
    random = torch.Generator().manual_seed(0)

    def matrix(outputs: int, inputs: int, *, gated: bool = False) -> Any:
        weight = torch.randn(outputs, inputs, generator=random) / inputs**0.5
        return backend.pack(weight, torch.randn(outputs, generator=random) / 10, gated=gated)

    table = backend.pack(torch.randn(VOCABULARY, HIDDEN, generator=random) / 10)
    qkv = matrix((SHAPE.heads + 2 * SHAPE.kv_heads) * SHAPE.head_dim, HIDDEN)
    output = matrix(HIDDEN, SHAPE.heads * SHAPE.head_dim)
    gate_up, down = matrix(2 * INNER, HIDDEN, gated=True), matrix(HIDDEN, INNER)
    norm = Norm((1 + torch.rand(HIDDEN, generator=random)).to(backend.device), 1e-5)
    frequencies = torch.rand(SHAPE.head_dim // 2, generator=random).to(backend.device)

    def layer(ops: Operations[Any, Any]) -> Any:
        x = ops.embed(table)
        queries = ops.rotate_and_store(ops.norm_linear(x, norm, qkv), ops.angles(frequencies), 0)
        x = ops.add_linear(x, ops.attend(queries, 0), output)
        return ops.add_linear(x, ops.norm_swiglu(x, norm, gate_up), down)

    step, pool = backend.compile(layer), backend.new_pool(SHAPE, 20)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=271)
    long, short = np.split(np.arange(20, dtype=np.int32)[::-1], [17])
    prefill = [Chunk(tokens[:270], 0, long, True), Chunk(tokens[:5], 0, short, True)]
    decode = [Chunk(tokens[270:], 270, long, True), Chunk(tokens[5:6], 5, short, True)]
    return torch.cat([step(Batch.of(chunks), pool).cpu() for chunks in (prefill, decode)])
