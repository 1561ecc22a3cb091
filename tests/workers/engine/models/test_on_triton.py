"""Whole models on the Triton kernels. tests/kernels/test_triton.py runs this file."""

import os

import numpy as np
import pytest
import torch

from ace_kernels.reference import ReferenceBackend
from tests.workers.engine.model_bench import ModelBench
from tests.workers.engine.models.tiny import save_chat_model
from tests.workers.engine.test_overlap import NoRepeats
from workers.engine.models import Model, read_config
from workers.engine.models.checkpoint import Checkpoint
from workers.engine.models.sampling_check import checked_steps

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"
)

SETTINGS = {
    "mistral": {"num_hidden_layers": 1, "sliding_window": 5},
    "gemma3": {"num_hidden_layers": 2, "sliding_window": 5},
    "granite": {"num_hidden_layers": 2, "layer_types": ["attention", "mamba"], "mamba_n_heads": 3},
    "qwen3_5_moe": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_value_heads": 2,
        "shared_expert_intermediate_size": 16,
    },
}
# Chunks as (sequence, start, end, logits). The steps are padded to 16 rows, then to 4.
STEPS = [[(0, 0, 10, 2), (1, 0, 1, 0)], [(1, 1, 3, 1), (0, 10, 11, 1)]]


def logits(folder, backend):
    model = Model(read_config(folder), Checkpoint(folder), backend)
    pools = model.new_pools({"full": 32, "window": 32, "state": 2})
    for step in STEPS:
        chunks = [
            model.chunk(np.arange(start, end) + 50 * n, start, np.array([n], np.int32), wanted, n)
            for n, start, end, wanted in step
        ]
        yield model.forward(chunks, pools)


@pytest.mark.parametrize("family", SETTINGS)
def test_a_model_runs_through_the_triton_kernels(tmp_path, family):
    """As a graph would run it. Padding must leave page 0 and state 0, which are in use, alone."""
    from ace_kernels.gpu.backend import TritonBackend

    folder = save_chat_model(tmp_path, family, num_key_value_heads=1, **SETTINGS[family])
    actual = list(logits(folder, TritonBackend(torch.float32, "cpu", graphs=True)))
    torch.testing.assert_close(actual, list(logits(folder, ReferenceBackend())), atol=5e-5, rtol=0)


class TritonBench(ModelBench):
    def steps_for(self, model, pools, queued):
        steps = checked_steps(model, pools)
        assert steps.queued == queued, model.backend
        return steps


def small_model(folder, backend):
    settings = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = save_chat_model(folder, "llama", **settings)
    return Model(read_config(folder), Checkpoint(folder), backend)


async def test_the_engine_gives_the_same_replies_through_the_triton_kernels(tmp_path):
    from ace_kernels.gpu.backend import TritonBackend

    async def replies(backend, queued):
        bench = TritonBench(small_model(tmp_path, backend), 256, {}, queued=queued)
        sampled = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "frequency_penalty": 1}
        jobs = [bench.submit([3] * 14, 5, grammar=NoRepeats(4)), bench.submit([4], 6, **sampled)]
        await bench.finish()
        return [job.reply for job in jobs]

    expected = await replies(ReferenceBackend(), queued=False)
    assert await replies(TritonBackend(torch.float32, "cpu", graphs=True), queued=True) == expected


@pytest.mark.parametrize(
    ("target", "fault", "problem"),
    [
        ("gpu.draws._BELOW_ONE", 0.0, "disagrees with the reference"),
        ("gpu.draws.kernels.report_tokens", None, "failed with TypeError"),
    ],
)
def test_faulty_sampling_falls_back_to_the_host(tmp_path, monkeypatch, target, fault, problem):
    from ace_kernels.gpu.backend import TritonBackend

    monkeypatch.setattr(f"ace_kernels.{target}", fault)
    model = small_model(tmp_path, TritonBackend(torch.float32, "cpu"))
    assert not checked_steps(model, model.new_pools({"full": 16})).queued
    assert model.backend.startswith("Triton")
    assert f"a slower fallback: sampling on the device {problem}" in model.backend
