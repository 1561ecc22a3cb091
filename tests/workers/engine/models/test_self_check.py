"""On a GPU, a back end that fails its self-check is passed over, and the engine says so.

Plain torch on the CPU, in bfloat16, stands in for the kernels, with faults that they might have.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ace_kernels import select_backend
from ace_kernels.reference import ReferenceBackend, ReferenceOperations
from ace_kernels.selection import TOLERANCES
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.models import read_config
from workers.engine.models.self_check import error_against_reference


class StandIn(ReferenceBackend):
    def __init__(self, operations=ReferenceOperations, name="stand-in"):
        self.name, self.operations = name, operations
        super().__init__(torch.bfloat16)

    def compile(self, forward):
        return lambda batch, pools: forward(self.operations(batch, pools, "cpu")).float()


class StalePositions(ReferenceOperations):
    """As a graph would be that replayed the positions it recorded."""

    def angles(self, frequencies):
        angles = super().angles(frequencies)
        return angles if len(angles) > 2 else angles[:1].expand_as(angles)


class NoWindow(ReferenceOperations):
    def attend(self, queries, attention):
        pools = self.pools.items()
        self.pools = {n: replace(p, shape=replace(p.shape, window=None)) for n, p in pools}
        return super().attend(queries, attention)


class ForgottenState(ReferenceOperations):
    def scan(self, projected, mamba):
        shape, states = self.pools["state"].shape, self.pools["state"].storage
        states[:, mamba.layer, : shape.inner * shape.state_dim] = 0
        return super().scan(projected, mamba)


class NotANumber(ReferenceOperations):
    def attend(self, queries, attention):
        return super().attend(queries, attention) * torch.nan


class NoLaunch(ReferenceOperations):
    def embed(self, table, scale=1.0):
        raise RuntimeError("Failed to find C compiler.")


def self_check_of(folder, family):
    return partial(error_against_reference, read_config(save_chat_model(folder, family)), "none")


@pytest.mark.parametrize(
    ("family", "fault"),
    [("llama", StalePositions), ("gemma3", NoWindow), ("granite", ForgottenState)],
)
def test_the_self_check_tells_a_fault_from_rounding(tmp_path, family, fault):
    self_check = self_check_of(tmp_path, family)
    assert 3 * self_check(StandIn()) < TOLERANCES["bfloat16"] < self_check(StandIn(fault))


@pytest.mark.parametrize(
    ("with_graphs", "without", "description"),
    [
        (ReferenceOperations, NoLaunch, "graphs on cpu, bfloat16"),
        (
            StalePositions,
            ReferenceOperations,
            "kernels on cpu, bfloat16 (a slower fallback: the CUDA graphs disagree with the "
            "reference)",
        ),
        (
            NotANumber,
            NoLaunch,
            "plain torch on cuda, bfloat16 (a slower fallback: the CUDA graphs disagree with the "
            "reference; the Triton kernels failed with RuntimeError('Failed to find C compiler.'))",
        ),
    ],
)
def test_graphs_give_way_to_kernels_and_kernels_to_plain_torch(
    tmp_path, monkeypatch, caplog, with_graphs, without, description
):
    def backend(dtype, device, kv_dtype, graphs):
        return StandIn(with_graphs, "graphs") if graphs else StandIn(without, "kernels")

    pytest.importorskip("triton")
    self_check = self_check_of(tmp_path, "llama")
    monkeypatch.setattr("ace_kernels.gpu.backend.TritonBackend", backend)
    monkeypatch.setattr("ace_kernels.selection._gpu_dtype", lambda *_: "bfloat16")
    assert select_backend("auto", 1, "cuda", self_check).description == description
    assert (description in caplog.text) == ("fallback" in description)
