"""Native results do not depend on batching, chunking, page placement, sharing or threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch

from ace_kernels import (
    PAGE_TOKENS,
    Attention,
    AttentionShape,
    Batch,
    Chunk,
    Mamba,
    Norm,
    StateShape,
)
from ace_kernels.interface import DeltaNet, Experts

FULL = AttentionShape(layers=2, heads=6, kv_heads=2, head_dim=24)
WINDOW = AttentionShape(layers=1, heads=6, kv_heads=2, head_dim=24, window=301)
STATE = StateShape(layers=2, heads=2, head_dim=70, groups=1, state_dim=5, taps=4)
HIDDEN, INNER, LENGTH, PAGES = 50, 1300, 600, 38
TOKENS = np.random.default_rng(0).integers(64, size=LENGTH)
IN_ORDER = np.arange(PAGES, dtype=np.int32)


def compile_model(backend, *, sampled_only=False):
    """It has every kind of layer and every format of weights."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(*shape, generator=generator)

    def matrix(outputs, inputs, **options):
        return backend.pack(random(outputs, inputs) / inputs**0.5, **options)

    table, qkv, output = matrix(64, HIDDEN), matrix(10 * 24, HIDDEN), matrix(HIDDEN, 6 * 24)
    gate_up = matrix(2 * INNER, HIDDEN, gated=True, quantization="int8")
    down = matrix(HIDDEN, INNER, quantization="mxfp4")
    into_scan, out_of_scan = matrix(STATE.projected, HIDDEN), matrix(HIDDEN, STATE.inner)
    norm, frequencies = Norm(torch.ones(HIDDEN), 1e-5), random(12)
    convolution = random(STATE.taps, STATE.channels), random(STATE.channels)
    heads = random(2), -random(2).abs()
    recurrent = *convolution, *heads, Norm(torch.ones(STATE.inner), 1e-5)
    mamba, delta_net = Mamba(0, *recurrent, skip=random(2)), DeltaNet(1, *recurrent)
    into_delta, scalars = matrix(STATE.projected - 2, HIDDEN), matrix(4, HIDDEN)
    ups = backend.stack([matrix(2 * 40, HIDDEN, gated=True) for _ in range(7)])
    downs = backend.stack(
        [matrix(HIDDEN, 40, quantization=each) for each in ["none", *["int8"] * 6]]
    )
    experts = Experts(norm, matrix(7, HIDDEN), ups, downs, chosen=3, renormalized=True)
    layers = Attention("full", 0, 0.2), Attention("window", 0, 0.2), Attention("full", 1, 0.2)

    def forward(ops):
        x, angles = ops.embed(table), ops.angles(frequencies)
        x = ops.add_linear(x, ops.scan(ops.norm_linear(x, norm, into_scan), mamba), out_of_scan)
        inputs = (ops.norm_linear(x, norm, each) for each in (into_delta, scalars))
        x = ops.add_linear(x, ops.delta_rule(*inputs, delta_net), out_of_scan)
        x = ops.add_experts(ops.sigmoid_gate(x, x), experts)
        for layer in layers:
            queries = ops.rotate_and_store(ops.norm_linear(x, norm, qkv), angles, layer)
            if sampled_only and layer is layers[-1]:
                x, queries = ops.keep_sampled(x, queries)
            x = ops.add_normed_linear(x, ops.attend(queries, layer), output, norm)
        return ops.add_linear(x, ops.norm_swiglu(x, norm, gate_up), down)

    step = backend.compile(forward)
    return lambda chunks, pools: step(Batch.of(chunks), pools)


def new_pools(backend, pages=PAGES, states=2):
    """Full of random bytes."""
    pools = {
        "full": backend.new_pool(FULL, pages),
        "window": backend.new_pool(WINDOW, pages),
        "state": backend.new_state_pool(STATE, states),
    }
    for pool in pools.values():
        pool.storage.view(torch.uint8).random_(generator=torch.Generator().manual_seed(1))
    return pools


def chunk(start, end, pages=IN_ORDER, state=(0, 0), logits=0, tokens=TOKENS):
    window_pages = pages.copy()
    window_pages[: max(start - WINDOW.window + 1, 0) // PAGE_TOKENS] = 2**30  # Must not be read.
    return Chunk(tokens[start:end], start, pages, logits, window_pages, state)


def in_one_step(backend):
    return compile_model(backend)([chunk(0, LENGTH)], new_pools(backend))


@pytest.fixture(scope="module")
def expected(native):
    return in_one_step(native(1))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_chunks_beside_any_neighbour(native, expected, threads):
    random = np.random.default_rng(threads)
    backend = native(threads)
    step, pools = compile_model(backend), new_pools(backend, PAGES + 1)
    spare, pages = np.split(random.permutation(PAGES + 1).astype(np.int32), [1])
    cuts = {0, 1, 2, 255, 256, 257, 599, LENGTH, *random.integers(LENGTH, size=12).tolist()}

    rows = []
    for start, end in pairwise(sorted(cuts)):
        neighbour = chunk(0, random.integers(1, 14), spare, (1, 1))
        rows.append(step([neighbour, chunk(start, end, pages)], pools)[len(neighbour.tokens) :])

    assert torch.equal(torch.cat(rows), expected)


def test_any_number_of_logits(native, expected):
    backend = native(2)
    step, pools = compile_model(backend, sampled_only=True), new_pools(backend)
    start = 0
    for logits, end in enumerate([250, 251, 253, 258, *range(300, 601, 30)]):
        rows = step([chunk(start, end, logits=logits)], pools)
        assert torch.equal(rows, expected[end - logits : end])
        start = end


@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_that_share_prefixes_of_any_length(native, expected, threads):
    """Each forks from the first sequence, and goes on in pages of its own."""
    forks = [(512, 1), (512, 3), (240, 30), (512, 1), (256, 2), (560, 1), (496, 20), (528, 70)]
    backend = native(threads)
    step, pools = compile_model(backend), new_pools(backend, 9 * PAGES, 2 * PAGES)
    for page, start in enumerate(range(0, 560, PAGE_TOKENS)):
        step([chunk(start, start + PAGE_TOKENS, state=(page, page + 1))], pools)

    chunks = []
    for n, (start, length) in enumerate(forks, 1):
        shared = start // PAGE_TOKENS
        pages = np.concatenate([IN_ORDER[:shared], n * PAGES + IN_ORDER[shared:]])
        chunks.append(chunk(start, start + length, pages, (shared, PAGES + n)))

    assert torch.equal(step(chunks, pools), torch.cat([expected[c.start : c.end] for c in chunks]))


def test_slots_copied_to_other_pools(native, expected):
    backend, start = native(2), 405
    step, source, target = compile_model(backend), new_pools(backend), new_pools(backend)
    step([chunk(0, start)], source)
    pages, positions = IN_ORDER[::-1].copy(), np.arange(start)
    slots = pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    target["full"].write(slots, source["full"].read(positions))
    recent = slice(1 - WINDOW.window, None)
    target["window"].write(slots[recent], source["window"].read(positions[recent]))
    target["state"].write([1], source["state"].read([0]))

    assert torch.equal(target["full"].read(slots), source["full"].read(positions))
    assert torch.equal(step([chunk(start, LENGTH, pages, (1, 1))], target), expected[start:])


def test_callers_on_several_threads_take_turns(native, expected):
    with ThreadPoolExecutor(3) as callers:
        results = callers.map(in_one_step, [native(3)] * 3)
    assert all(torch.equal(result, expected) for result in results)
