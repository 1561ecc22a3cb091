"""Each operation of each back end agrees with the reference, on odd shapes and page edges."""

from dataclasses import replace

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
from ace_kernels.reference import ReferenceBackend

NO_ATTENTION = AttentionShape(1, 1, 1, 2)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def chunk(start, end, first_page=0, logits=1, state=None):
    """Token ids equal positions, so that a table's rows serve as activations. Pages run back."""
    pages = first_page + np.arange(39, -1, -1, dtype=np.int32)
    return Chunk(np.arange(start, end), start, pages, logits, pages[::-1], state)


def tolerance(backend):
    return 2e-5 if "float32" in backend.description else 4e-3


def new_pools(backend, shape):
    """Full of NaN."""
    pools = {"full": backend.new_pool(NO_ATTENTION, 120)}
    if isinstance(shape, StateShape):
        pools["state"] = backend.new_state_pool(shape, 4)
    else:
        pools["window" if shape.window else "full"] = backend.new_pool(shape, 120)
    for pool in pools.values():
        pool.storage.view(torch.uint8).fill_(0xFF)
    return pools


def assert_agrees(backend, define, steps, shape=NO_ATTENTION):
    """`define(pack)` returns a forward function."""
    results = []
    for runner in (backend, ReferenceBackend()):
        step, pools = runner.compile(define(runner.pack)), new_pools(runner, shape)
        results.append(torch.cat([step(Batch.of(chunks), pools) for chunks in steps]))
    actual, expected = results
    assert actual.shape == expected.shape
    errors = (actual - expected).norm(dim=1)
    assert (errors <= tolerance(backend) * expected.norm(dim=1)).all(), errors.max()


@pytest.mark.parametrize(("rows", "width", "scale"), [(1, 1, 1.0), (35, 33, 12.0), (3, 576, 1.0)])
def test_embed(backend, rows, width, scale):
    def define(pack):
        table = pack(random(rows, width))
        return lambda ops: ops.embed(table, scale)

    assert_agrees(backend, define, [[chunk(0, rows)]])


def test_angles(backend):
    pages = np.zeros(8192, np.int32)
    far = Chunk(np.zeros(3, int), 131_000, pages, 1, pages)
    frequencies = random(11).abs()
    assert_agrees(backend, lambda _: lambda ops: ops.angles(frequencies), [[chunk(0, 3), far]])


def multiply(operation, rows, inputs, outputs, quantization="none"):
    gated = operation.endswith("glu")

    def define(pack):
        x, residual = pack(random(rows, inputs)), pack(random(rows, outputs))
        stacked = outputs * (2 if gated else 1)
        weight = random(stacked, inputs) / inputs**0.5
        matrix = pack(weight, random(stacked), gated=gated, quantization=quantization)
        before, after = (Norm(1 + random(size) / 4, 0.1) for size in (inputs, outputs))
        if operation.startswith("norm"):
            return lambda ops: getattr(ops, operation)(ops.embed(x), before, matrix)
        norms = [after] * (operation == "add_normed_linear")
        return lambda ops: getattr(ops, operation)(
            ops.embed(residual), ops.embed(x), matrix, *norms
        )

    return define


@pytest.mark.parametrize(
    "operation", ["norm_linear", "norm_swiglu", "norm_geglu", "add_linear", "add_normed_linear"]
)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 576, 64), (2, 7, 5), (5, 33, 31), (13, 100, 1050)]
)
def test_multiplies(backend, operation, rows, inputs, outputs):
    assert_agrees(backend, multiply(operation, rows, inputs, outputs), [[chunk(0, rows)]])


@pytest.mark.parametrize("quantization", ["int8", "mxfp4", "fp8"])
@pytest.mark.parametrize(
    ("operation", "rows", "inputs", "outputs"),
    [("norm_linear", 1, 576, 64), ("norm_swiglu", 5, 33, 31), ("add_linear", 19, 100, 70)],
)
def test_quantized_multiplies(backend, quantization, operation, rows, inputs, outputs):
    define = multiply(operation, rows, inputs, outputs, quantization)
    assert_agrees(backend, define, [[chunk(0, rows)]])


@pytest.mark.parametrize("quantization", ["int8", "mxfp4", "fp8"])
def test_quantized_embed(backend, quantization):
    def define(pack):
        table = pack(random(9, 70), quantization=quantization)
        return lambda ops: ops.embed(table, 3.0)

    assert_agrees(backend, define, [[chunk(0, 9)]])


@pytest.mark.parametrize("quantization", ["none", "int8", "mxfp4", "fp8"])
@pytest.mark.parametrize("rows", [19, 23, 49])
def test_the_largest_input_meets_the_largest_weight_at_every_offset(backend, quantization, rows):
    def define(pack):
        spikes = torch.eye(64) * 5.5 + 0.5  # A zero beside it would hide a sum that wrapped.
        x, matrix = pack(spikes), pack(spikes, quantization=quantization)
        return lambda ops: ops.add_linear(ops.embed(x), ops.embed(x), matrix)

    assert_agrees(backend, define, [[chunk(0, rows)]])


def test_rows_that_are_parallel_opposite_lopsided_or_zero(backend):
    """Parallel rows make the largest sums that fixed point can meet."""
    x = torch.ones(4, 4099)
    x[1], x[2, 1:], x[3] = -1, 0, 0

    def define(pack):
        table, zeros = pack(x), pack(torch.zeros(4, 4))
        return lambda ops: ops.add_linear(ops.embed(zeros), ops.embed(table), table)

    assert_agrees(backend, define, [[chunk(0, 4)]])


def attention_over(shape, qkv=None, *, sampled_only=False, rotated=True, **changes):
    if qkv is None:
        qkv = random(300, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    frequencies = random(shape.head_dim // 2).abs()
    layer = Attention("window" if shape.window else "full", 1, shape.head_dim**-0.5)
    layer = replace(layer, **changes)

    def define(pack):
        table = pack(qkv)

        def forward(ops):
            angles = ops.angles(frequencies) if rotated else None
            queries = ops.rotate_and_store(ops.embed(table), angles, layer)
            if sampled_only:
                [queries] = ops.keep_sampled(queries)
            return ops.attend(queries, layer)

        return forward

    return define


MIXED_STEPS = [
    [chunk(0, PAGE_TOKENS - 1), chunk(0, 1, 40)],
    [chunk(PAGE_TOKENS - 1, PAGE_TOKENS), chunk(1, 2 * PAGE_TOKENS + 3, 40), chunk(0, 2, 80)],
    [chunk(PAGE_TOKENS, PAGE_TOKENS + 1), chunk(2, 3, 80)],
]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 6), (7, 1, 80), (2, 1, 256)]
)
def test_prefill_and_decode_attention_in_one_batch(backend, heads, kv_heads, head_dim):
    shape = AttentionShape(2, heads, kv_heads, head_dim)
    assert_agrees(backend, attention_over(shape), MIXED_STEPS, shape)


@pytest.mark.parametrize("window", [1, 16, 21])
def test_short_windows(backend, window):
    shape = AttentionShape(2, 2, 1, 8, window)
    assert_agrees(backend, attention_over(shape), MIXED_STEPS, shape)


@pytest.mark.parametrize("window", [None, 150])
def test_attention_across_blocks(backend, window):
    shape = AttentionShape(2, 3, 1, 16, window)
    steps = [[chunk(0, 255, logits=30)], [chunk(255, 259, logits=4)], [chunk(259, 260)]]
    assert_agrees(backend, attention_over(shape, sampled_only=True), steps, shape)


@pytest.mark.parametrize("rotated", [True, False])
def test_normed_heads_and_another_scale(backend, rotated):
    shape = AttentionShape(2, 3, 1, 20)
    norms = Norm(1 + random(20) / 4, 0.1), Norm(1 - random(20) / 4, 0.1)
    define = attention_over(shape, rotated=rotated, head_norms=norms, scale=0.4)
    assert_agrees(backend, define, [[chunk(0, 6)], [chunk(6, 7)]], shape)


def test_even_attention_over_equal_values(backend):
    """It makes the largest sums of values that fixed point can meet."""
    shape = AttentionShape(2, 1, 1, 4)
    qkv = torch.tensor([0.0] * 4 + [1.0] * 8).repeat(300, 1)
    assert_agrees(backend, attention_over(shape, qkv, sampled_only=True), [[chunk(0, 256)]], shape)


def test_only_sampled_rows_are_kept(backend):
    shape = AttentionShape(2, 4, 2, 8)
    steps = [
        [chunk(0, 5, logits=0)],
        [chunk(5, 9, logits=3), chunk(0, 4, 40, logits=0), chunk(0, 3, 80)],
    ]
    assert_agrees(backend, attention_over(shape, sampled_only=True), steps, shape)


STATE_STEPS = [
    [chunk(0, 67, state=(0, 0)), chunk(0, 1, state=(0, 1))],
    [chunk(67, 68, state=(0, 2)), chunk(1, 3, state=(1, 1)), chunk(67, 72, state=(0, 3))],
    [chunk(68, 69, state=(2, 2)), chunk(3, 4, state=(1, 1)), chunk(67, 68, state=(0, 0))],
]
STATE_SHAPES = {"real": StateShape(2, 1, 64, 1, 128, 4), "odd": StateShape(2, 4, 5, 2, 7, 3)}


def recurrent(shape):
    return {
        "layer": 1,
        "taps": random(shape.taps, shape.channels) / 2,
        "conv_bias": random(shape.channels),
        "dt_bias": random(shape.heads) - 2,
        "decay": -random(shape.heads).exp() / 4,
        "norm": Norm(1 + random(shape.inner) / 4, 0.1),
    }


@pytest.mark.parametrize("kind", STATE_SHAPES)
def test_scan_from_zeros_in_place_and_from_a_checkpoint(backend, kind):
    shape = STATE_SHAPES[kind]
    mamba = Mamba(**recurrent(shape), skip=random(shape.heads))

    def define(pack):
        table = pack(random(80, shape.projected))
        return lambda ops: ops.scan(ops.embed(table), mamba)

    assert_agrees(backend, define, STATE_STEPS, shape)


@pytest.mark.parametrize("kind", [*STATE_SHAPES, "repeated keys"])
def test_delta_rule_from_zeros_in_place_and_from_a_checkpoint(backend, kind):
    shape = replace(STATE_SHAPES.get(kind, STATE_SHAPES["odd"]), delta_rule=True)
    layer = DeltaNet(**recurrent(shape))
    projected, scalars = random(80, shape.projected), random(80, 2 * shape.heads)
    if kind == "repeated keys":  # Each write then undoes the last, and nothing fades.
        projected[:, 2 * shape.inner :] = projected[0, 2 * shape.inner :]
        scalars[:, : shape.heads], scalars[:, shape.heads :] = -9, 9

    def define(pack):
        tables = pack(projected), pack(scalars)
        return lambda ops: ops.delta_rule(*map(ops.embed, tables), layer)

    assert_agrees(backend, define, STATE_STEPS, shape)


@pytest.mark.parametrize("gates", [1, 37])
def test_sigmoid_gate(backend, gates):
    def define(pack):
        tables = pack(random(3, 37)), pack(random(3, gates))
        return lambda ops: ops.sigmoid_gate(*map(ops.embed, tables))

    assert_agrees(backend, define, [[chunk(0, 3)]])


@pytest.mark.parametrize(
    ("rows", "count", "chosen", "renormalized", "quantization"),
    [
        (1, 9, 3, True, "none"),
        (40, 3, 2, False, "none"),
        (5, 4, 4, True, "int8"),
        (3, 2, 1, True, "mxfp4"),
        (3, 3, 2, True, "fp8"),
    ],
)
def test_experts(backend, rows, count, chosen, renormalized, quantization):
    hidden, inner = 70, 37
    ups, downs = random(count, 2 * inner, hidden) / 8, random(count, hidden, inner) / 6

    def define(pack):
        stack = pack.__self__.stack
        gate_up = stack([pack(each, gated=True, quantization=quantization) for each in ups])
        down = stack([pack(each, quantization=quantization) for each in downs])
        norm, router = Norm(1 + random(hidden) / 4, 0.1), pack(random(count, hidden) / 8)
        experts = Experts(norm, router, gate_up, down, chosen, renormalized)
        table = pack(random(rows, hidden) / 4)
        return lambda ops: ops.add_experts(ops.embed(table), experts)

    assert_agrees(backend, define, [[chunk(0, rows)]])
