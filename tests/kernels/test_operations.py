"""Each operation of each back end agrees with the reference, on odd shapes and page edges."""

import numpy as np
import pytest
import torch

from kernels import PAGE_TOKENS, AttentionShape, Batch, Chunk, Norm
from kernels.reference import ReferenceBackend
from kernels.selfcheck import error_against_reference

NO_ATTENTION = AttentionShape(1, 1, 1, 2)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def chunk(start, end, first_page=0, wants_logits=True):
    """Token ids equal positions, so that a table's rows serve as activations. Pages run back."""
    pages = first_page + np.arange(39, -1, -1, dtype=np.int32)
    return Chunk(np.arange(start, end), start, pages, wants_logits)


def tolerance(backend):
    return 2e-5 if "float32" in backend.description else 4e-3


def assert_agrees(backend, define, steps, shape=NO_ATTENTION):
    """`define(pack)` returns a forward function. Pools start full of NaN."""
    results = []
    for runner in (backend, ReferenceBackend()):
        step, pool = runner.compile(define(runner.pack)), runner.new_pool(shape, 120)
        pool.storage.view(torch.uint8).fill_(0xFF)
        results.append(torch.cat([step(Batch.of(chunks), pool) for chunks in steps]))
    actual, expected = results
    assert actual.shape == expected.shape
    errors = (actual - expected).norm(dim=1)
    assert (errors <= tolerance(backend) * expected.norm(dim=1)).all(), errors.max()


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (35, 33), (3, 576)])
def test_embed(backend, rows, width):
    def define(pack):
        table = pack(random(rows, width))
        return lambda ops: ops.embed(table)

    assert_agrees(backend, define, [[chunk(0, rows)]])


def test_angles(backend):
    far = Chunk(np.zeros(3, int), 131_000, np.zeros(8192, np.int32), True)
    frequencies = random(11).abs()
    assert_agrees(backend, lambda _: lambda ops: ops.angles(frequencies), [[chunk(0, 3), far]])


@pytest.mark.parametrize("operation", ["norm_linear", "norm_swiglu", "add_linear"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 576, 64), (2, 7, 5), (5, 33, 31), (13, 100, 1050)]
)
def test_multiplies(backend, operation, rows, inputs, outputs):
    gated = operation == "norm_swiglu"
    norm = Norm(1 + random(inputs) / 4, 0.1)

    def define(pack):
        x, residual = pack(random(rows, inputs)), pack(random(rows, outputs))
        stacked = outputs * (2 if gated else 1)
        matrix = pack(random(stacked, inputs) / inputs**0.5, random(stacked), gated=gated)
        if operation == "add_linear":
            return lambda ops: ops.add_linear(ops.embed(residual), ops.embed(x), matrix)
        return lambda ops: getattr(ops, operation)(ops.embed(x), norm, matrix)

    assert_agrees(backend, define, [[chunk(0, rows)]])


def test_rows_that_are_parallel_opposite_lopsided_or_zero(backend):
    """Parallel rows make the largest sums that fixed point can meet."""
    x = torch.ones(4, 4099)
    x[1], x[2, 1:], x[3] = -1, 0, 0

    def define(pack):
        table, zeros = pack(x), pack(torch.zeros(4, 4))
        return lambda ops: ops.add_linear(ops.embed(zeros), ops.embed(table), table)

    assert_agrees(backend, define, [[chunk(0, 4)]])


def attention_over(qkv, shape, *, sampled_only=False):
    frequencies = random(shape.head_dim // 2).abs()

    def define(pack):
        table = pack(qkv)

        def forward(ops):
            queries = ops.rotate_and_store(ops.embed(table), ops.angles(frequencies), 1)
            if sampled_only:
                [queries] = ops.keep_sampled(queries)
            return ops.attend(queries, 1)

        return forward

    return define


def random_qkv(shape):
    return random(300, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 6), (7, 1, 80), (4, 2, 128)]
)
def test_prefill_and_decode_attention_in_one_batch(backend, heads, kv_heads, head_dim):
    shape = AttentionShape(2, heads, kv_heads, head_dim)
    edge = PAGE_TOKENS
    steps = [
        [chunk(0, edge - 1), chunk(0, 1, 40)],
        [chunk(edge - 1, edge), chunk(1, 2 * edge + 3, 40), chunk(0, 2, 80)],
        [chunk(edge, edge + 1), chunk(2, 3, 80)],
    ]
    assert_agrees(backend, attention_over(random_qkv(shape), shape), steps, shape)


def test_attention_across_blocks(backend):
    shape = AttentionShape(2, 3, 1, 16)
    steps = [[chunk(0, 255)], [chunk(255, 259)], [chunk(259, 260)]]
    assert_agrees(backend, attention_over(random_qkv(shape), shape), steps, shape)


def test_even_attention_over_equal_values(backend):
    """It makes the largest sums of values that fixed point can meet."""
    shape = AttentionShape(2, 1, 1, 4)
    qkv = torch.tensor([0.0] * 4 + [1.0] * 8).repeat(300, 1)
    assert_agrees(backend, attention_over(qkv, shape, sampled_only=True), [[chunk(0, 256)]], shape)


def test_only_sampled_rows_are_kept(backend):
    shape = AttentionShape(2, 4, 2, 8)
    steps = [
        [chunk(0, 5, wants_logits=False)],
        [chunk(5, 9), chunk(0, 4, 40, wants_logits=False), chunk(0, 3, 80)],
    ]
    define = attention_over(random_qkv(shape), shape, sampled_only=True)
    assert_agrees(backend, define, steps, shape)


def test_a_whole_layer(backend):
    assert error_against_reference(backend) < tolerance(backend)
