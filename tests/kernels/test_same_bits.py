"""Native results do not depend on batching, chunking, page placement or threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch

from kernels import AttentionShape, Batch, Chunk, Norm

SHAPE = AttentionShape(layers=2, heads=6, kv_heads=2, head_dim=24)
HIDDEN, INNER, LENGTH, PAGES = 50, 1300, 600, 38
TOKENS = np.random.default_rng(0).integers(64, size=LENGTH)


def compile_model(backend):
    random = torch.Generator().manual_seed(0)

    def matrix(outputs, inputs, gated=False):
        weight = torch.randn(outputs, inputs, generator=random) / inputs**0.5
        return backend.pack(weight, gated=gated)

    table, qkv, output = matrix(64, HIDDEN), matrix(10 * 24, HIDDEN), matrix(HIDDEN, 6 * 24)
    gate_up, down = matrix(2 * INNER, HIDDEN, gated=True), matrix(HIDDEN, INNER)
    norm, frequencies = Norm(torch.ones(HIDDEN), 1e-5), torch.rand(12, generator=random)

    def forward(ops):
        x, angles = ops.embed(table), ops.angles(frequencies)
        for layer in range(SHAPE.layers):
            queries = ops.rotate_and_store(ops.norm_linear(x, norm, qkv), angles, layer)
            x = ops.add_linear(x, ops.attend(queries, layer), output)
            x = ops.add_linear(x, ops.norm_swiglu(x, norm, gate_up), down)
        return x

    return backend.compile(forward)


def in_one_step(backend):
    whole = Chunk(TOKENS, 0, np.arange(PAGES, dtype=np.int32), True)
    return compile_model(backend)(Batch.of([whole]), backend.new_pool(SHAPE, PAGES))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_chunks_beside_any_neighbour(native, threads):
    random = np.random.default_rng(threads)
    backend = native(threads)
    step, pool = compile_model(backend), backend.new_pool(SHAPE, PAGES + 1)
    pool.storage.copy_(torch.from_numpy(random.integers(256, size=pool.storage.shape)))
    spare, pages = np.split(random.permutation(PAGES + 1).astype(np.int32), [1])
    cuts = {0, 1, 2, 255, 256, 257, 599, LENGTH, *random.integers(LENGTH, size=12).tolist()}

    rows = []
    for start, end in pairwise(sorted(cuts)):
        neighbour = Chunk(TOKENS[-random.integers(1, 14) :], 0, spare, True)
        batch = Batch.of([neighbour, Chunk(TOKENS[start:end], start, pages, True)])
        rows.append(step(batch, pool)[len(neighbour.tokens) :])

    assert torch.equal(torch.cat(rows), in_one_step(native(1)))


def test_callers_on_several_threads_take_turns(native):
    backend = native(3)
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(in_one_step, [backend] * 3)
    assert all(torch.equal(first, other) for other in others)
