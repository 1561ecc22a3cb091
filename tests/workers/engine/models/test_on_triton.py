"""A whole model on the Triton kernels. tests/kernels/test_triton.py runs this file."""

import os

import pytest
import torch

from tests.workers.engine.models.tiny import our_logits, save_tiny, their_logits
from workers.engine.models import Model, read_config
from workers.engine.models.checkpoint import Checkpoint


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
def test_a_model_runs_through_the_triton_kernels(tmp_path):
    from kernels.gpu.backend import TritonBackend

    folder = save_tiny(tmp_path, attention_bias=True)
    model = Model(read_config(folder), Checkpoint(folder), TritonBackend(torch.float32, "cpu"))
    torch.testing.assert_close(our_logits(model), their_logits(folder), atol=5e-5, rtol=0)
