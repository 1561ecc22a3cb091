"""On a GPU, a back end that fails its self-check is passed over, and the engine says so.

Plain torch on the CPU, in bfloat16, stands in for the kernels, with faults that they might have.
"""

from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from ace_kernels import select_backend
from ace_kernels.checking import TOLERANCES
from ace_kernels.quantization import dequantize, quantize
from ace_kernels.reference import Dense, ReferenceBackend, ReferenceOperations
from ace_kernels.selection import Needs
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.models import read_config
from workers.engine.models.self_check import error_against_reference


class StandIn(ReferenceBackend):
    def __init__(self, operations=ReferenceOperations, name="stand-in", kv_dtype="auto"):
        self.name, self.operations = name, operations
        super().__init__(torch.bfloat16, "cpu", kv_dtype)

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


class UnsharedPrefix(ReferenceOperations):
    """As if decodes that share a prefix had skipped it, and never added its attention."""

    def attend(self, queries, attention):
        if len(self.batch.chunks) > 2:
            pool = self.pools["full"]
            self.pools = {"full": replace(pool, shape=replace(pool.shape, window=1))}
        return super().attend(queries, attention)


class RoundsInputs(Dense):
    """As torch's scaled multiply is used."""

    def __call__(self, x):
        return super().__call__(dequantize(quantize(x, "fp8")).to(x.dtype))


class Fp8StandIn(StandIn):
    def pack(self, weight, bias=None, **options):
        dense = super().pack(weight, bias, **options)
        return (
            RoundsInputs(dense.weight, dense.bias)
            if options.get("quantization") == "fp8"
            else dense
        )


@pytest.mark.parametrize(
    ("family", "fault"),
    [("llama", UnsharedPrefix), ("gemma3", NoWindow), ("granite", ForgottenState)],
)
def test_the_self_check_tells_a_fault_from_rounding_to_fp8(tmp_path, family, fault):
    config = read_config(save_chat_model(tmp_path, family))
    rounding, faulty = (
        error_against_reference(config, "fp8", Fp8StandIn(each, kv_dtype="fp8"), "fp8")
        for each in (ReferenceOperations, fault)
    )
    assert 2 * rounding < TOLERANCES["fp8 inputs"] < faulty


EVERYTHING = "graphs shared_prefixes flash widened_multiplies fp8_conversions scaled_multiplies"
NO_COMPILER = "failed with RuntimeError('Failed to find C compiler.')"


@pytest.mark.parametrize(
    ("faults", "capability", "left_out", "problems"),
    [
        ({}, (9, 0), "", ""),
        ({}, (8, 0), "fp8_conversions scaled_multiplies", ""),
        ({"graphs": NotANumber}, (9, 0), "graphs", "the CUDA graphs disagree with the reference"),
        (
            {"shared_prefixes": UnsharedPrefix, "scaled_multiplies": NoLaunch},
            (9, 0),
            "shared_prefixes scaled_multiplies",
            f"the shared prefixes disagree with the reference; the FP8 multiplies {NO_COMPILER}",
        ),
        (
            {"flash": NoLaunch},
            (9, 0),
            "flash",
            f"the prefill kernels (torch's flash) {NO_COMPILER}",
        ),
        ({"plainest": NoLaunch}, (9, 0), EVERYTHING, f"the Triton kernels {NO_COMPILER}"),
    ],
)
def test_a_feature_that_fails_costs_only_itself_and_the_status_says_so(
    tmp_path, monkeypatch, caplog, faults, capability, left_out, problems
):
    pytest.importorskip("triton")
    from ace_kernels.gpu import features, trial
    from ace_kernels.gpu.tuning import Prefill

    def backend(dtype, device, kv_dtype, tuning, graphs):
        flags = asdict(tuning) | {"graphs": graphs, "flash": tuning.prefill.kernel == "flash"}
        used = [name for name in EVERYTHING.split() if flags[name]]
        faulty = (faults[name] for name in (*used, "plainest") if name in faults)
        stand_in = StandIn(next(faulty, ReferenceOperations), " ".join(used))
        stand_in.tuning = tuning
        return stand_in

    config = read_config(save_chat_model(tmp_path))
    monkeypatch.setattr(features, "TritonBackend", backend)
    monkeypatch.setattr(trial, "fastest_prefill", lambda *_: trial.Outcome(Prefill("flash"), 321))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    self_check = partial(error_against_reference, config, "fp8")
    needs = Needs("fp8", "auto", config.attention())
    description = select_backend("auto", 1, "cuda", self_check, needs).description

    kept = " ".join(name for name in EVERYTHING.split() if name not in left_out.split())
    expected = f"{kept} on cpu, bfloat16" if kept else "plain torch on cuda, bfloat16"
    expected += ", prefill by torch's flash (321 TFLOP/s)" * ("flash" in kept)
    assert description == expected + f" (a slower fallback: {problems})" * bool(problems)
    assert (description in caplog.text) == bool(problems)
