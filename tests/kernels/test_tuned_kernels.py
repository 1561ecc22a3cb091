"""The Triton back end's optional features agree with the reference. test_triton.py runs this."""

import numpy as np
import pytest
import torch

from tests.kernels.conftest import INTERPRETED

if not INTERPRETED:
    pytest.skip("needs TRITON_INTERPRET=1", allow_module_level=True)

from ace_kernels import PAGE_TOKENS, Attention, AttentionShape, Batch, Chunk
from ace_kernels.gpu import attention, e4m3, matrices, prefill, sharing
from ace_kernels.gpu.attention_case import AttentionCase, Setting
from ace_kernels.gpu.backend import TritonBackend
from ace_kernels.gpu.tuning import Prefill, Tuning
from ace_kernels.quantization import dequantize, fp8_weight, from_e4m3, quantize, to_e4m3
from ace_kernels.reference import ReferenceBackend, relative_error
from tests.kernels.test_operations import MIXED_STEPS, attention_over, new_pools, random


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run."""
    names, kind = [], type(attention.attend)
    run = kind.run

    def recorded(kernel, *arguments, **named):
        names.append(kernel.fn.__name__)
        return run(kernel, *arguments, **named)

    monkeypatch.setattr(kind, "run", recorded)
    return names


def test_floats_round_to_e4m3_as_in_torch():
    exact = from_e4m3(torch.arange(127, dtype=torch.uint8))
    ties = (exact[1:] + exact[:-1]) / 2
    near = [ties.nextafter(torch.tensor(limit)) for limit in (0.0, 999.0)]
    x = torch.cat([exact, ties, *near, torch.tensor([1e-20])])
    x = torch.cat([x, -x])[None]  # Its largest is 448, so its scale is 1.
    codes, scale = torch.empty(x.shape, dtype=torch.uint8), torch.empty(1)
    e4m3.quantize_rows[1,](x, codes, scale, x.numel(), x.numel(), 1024)
    assert scale == 1
    assert torch.equal(codes, to_e4m3(x))


@pytest.mark.parametrize("conversions", [False, True])
def test_fp8_kv_is_stored_as_the_reference_stores_it(conversions):
    shape = AttentionShape(2, 2, 1, 16)
    qkv = random(40, 64)
    qkv[3, -1], qkv[5, -2] = 1e4, -torch.inf  # These saturate.
    define = attention_over(shape, qkv, rotated=False)
    triton = TritonBackend(torch.float32, "cpu", "fp8", Tuning(fp8_conversions=conversions))
    outputs, stored = [], []
    for backend in (triton, ReferenceBackend(kv_dtype="fp8")):
        step, pools = backend.compile(define(backend.pack)), new_pools(backend, shape)
        outputs.append(torch.cat([step(Batch.of(chunks), pools) for chunks in MIXED_STEPS]))
        stored.append(pools["full"].storage)
    assert torch.equal(*stored)
    assert relative_error(*outputs) < 4e-3


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
@pytest.mark.parametrize(
    "way",
    [Prefill("paged", 32, 4), Prefill("gathered", 64), Prefill("gathered", 128), Prefill("flash")],
    ids=str,
)
def test_each_way_to_prefill(launched, monkeypatch, way, kv_dtype):
    monkeypatch.setattr("ace_kernels.gpu.layer_attention.MIN_GATHERED_ROWS", 9)
    setting = Setting("cpu", torch.float16, kv_dtype, AttentionShape(1, 4, 2, 16))
    for start, end, streams in ((0, 19, 2), (131, 131 + 130 * (kv_dtype == "auto") + 9, 1)):
        assert AttentionCase(setting, Tuning(way), start, end, streams).error() < 4e-3
    assert (prefill.gather_kv.fn.__name__ in launched) == (way.kernel != "paged")


def branching_step():
    """Five decodes share 256 tokens, and three of those 512 more. Two chunks share nothing."""
    pages = iter(np.random.default_rng(0).permutation(120).astype(np.int32))

    def after(trunk, start, rows, logits):
        own = [next(pages) for _ in range(-(-(start + rows) // PAGE_TOKENS) - len(trunk))]
        return Chunk(np.arange(rows), start, np.array([*trunk, *own], np.int32), logits)

    root = [next(pages) for _ in range(17)]
    branch = root + [next(pages) for _ in range(31)]
    return [
        after(branch, 768, 1, 1),
        after(root, 600, 3, 2),  # Long enough by itself to be split.
        after([], 20, 1, 1),
        after(branch, 790, 2, 0),
        after(root, 272, 10, 1),  # A prefill, whose last row is then sampled alone.
        after(branch, 771, 8, 8),
        after(root, 275, 1, 1),
    ]


@pytest.mark.parametrize(
    ("graphs", "sampled_only", "kv_dtype"),
    [(False, False, "auto"), (True, True, "auto"), (False, True, "fp8")],
)
def test_decodes_on_shared_prefixes(launched, monkeypatch, graphs, sampled_only, kv_dtype):
    monkeypatch.setattr(sharing, "MIN_SAVED_TOKENS", 512)
    monkeypatch.setattr(sharing, "MIN_PART_TOKENS", 384)
    monkeypatch.setattr(sharing, "MAX_PROGRAMS", 3)  # Fewer than there are tiles.
    shape, layer = AttentionShape(1, 10, 2, 12), Attention("full", 0, 0.6)
    kv = random(120, 1, 2, PAGE_TOKENS, 2, 12)

    def result(backend):
        table, pool = backend.pack(random(10, 120)), backend.new_pool(shape, 120)
        pool.storage.copy_(to_e4m3(kv) if pool.is_fp8 else kv)

        def forward(ops):
            queries = ops.embed(table)
            return ops.attend(*(ops.keep_sampled(queries) if sampled_only else [queries]), layer)

        return backend.compile(forward)(Batch.of(branching_step()), {"full": pool})

    actual = result(TritonBackend(torch.float32, "cpu", kv_dtype, graphs=graphs))
    error = relative_error(actual, result(ReferenceBackend(kv_dtype=kv_dtype)))
    assert error < (4e-3 if kv_dtype == "fp8" else 2e-5)
    assert "attend_shared" in launched


def weight_in(form):
    weight = random(144, 200) / 14
    if form == "fp8 by block":
        return fp8_weight(to_e4m3(weight * 99), random(144, 2).abs() / 99, 128)
    return quantize(weight, form)


@pytest.mark.parametrize("form", ["int8", "mxfp4", "fp8", "fp8 by block"])
@pytest.mark.parametrize("rows", [3, 5])
def test_quantized_weights_are_widened_for_many_rows(launched, monkeypatch, form, rows):
    monkeypatch.setattr(matrices, "WIDENED_ROWS", 4)
    monkeypatch.setattr(matrices, "WIDENED_WEIGHTS", 1)  # Slabs of 128 rows.
    weight, bias, x, residual = weight_in(form), random(144), random(rows, 200), random(rows, 144)
    backend = TritonBackend(torch.float32, "cpu", tuning=Tuning(fp8_conversions=rows == 3))
    matrix, expected = backend.pack(weight, bias), x @ dequantize(weight).T + bias
    assert relative_error(matrix.add_to(residual.clone(), x), residual + expected) < 2e-5
    if form == "int8":
        assert relative_error(matrix(x), expected) < 2e-5
    assert set(launched) == {"look_up" if rows > 4 else "multiply"}


def test_fp8_weights_meet_fp8_inputs_in_torchs_scaled_multiply(launched):
    weight, bias, x = weight_in("fp8"), random(144).half(), random(3, 200).half()
    x[1] = 0
    tuning = Tuning(fp8_conversions=True, scaled_multiplies=True)
    matrix = TritonBackend(torch.float16, "cpu", tuning=tuning).pack(weight, bias)
    expected = dequantize(quantize(x, "fp8")) @ dequantize(weight).T + bias
    assert relative_error(matrix(x), expected) < 4e-3
    assert relative_error(matrix.add_to(x.new_ones(3, 144), x), 1 + expected) < 4e-3
    assert set(launched) == {"quantize_rows"}
