"""The back end that needs no compiler agrees with the reference."""

import numpy as np
import pytest
import torch

from ace_kernels import Batch, Chunk, Norm
from ace_kernels.cpu.prepacked import torch_backend
from ace_kernels.reference import ReferenceBackend


def logits_of(backend, wanted):
    random = torch.Generator().manual_seed(0)
    table = backend.pack(torch.randn(40, 33, generator=random))
    matrix = backend.pack(torch.randn(33, 33, generator=random), torch.ones(33))

    def forward(ops):
        [x] = ops.keep_sampled(ops.embed(table))
        return ops.norm_linear(ops.add_linear(x, x, matrix), Norm(torch.ones(33), 0.1), table)

    step, pages = backend.compile(forward), np.zeros(1, np.int32)
    return torch.cat([step(Batch.of([Chunk(np.arange(9), 0, pages, n)]), {}) for n in wanted])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
def test_a_tied_table_and_any_number_of_rows(dtype, tolerance):
    actual = logits_of(torch_backend(dtype), [0, 1, 9])
    expected = logits_of(ReferenceBackend(), [0, 1, 9])
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_float32_is_prepacked():
    assert torch_backend(torch.float32).description == "prepacked torch on cpu, float32"
