"""Build the Triton back end with each optional feature that passes the self-check on this card."""

from collections import ChainMap
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ace_kernels.checking import TOLERANCES, SelfCheck, problem_with
from ace_kernels.gpu.attention_case import Setting
from ace_kernels.gpu.backend import TritonBackend
from ace_kernels.gpu.trial import Outcome
from ace_kernels.gpu.tuning import PLAINEST, Tuning
from ace_kernels.quantization import Quantization


class Feature(NamedTuple):
    name: str  # As an engine's status gives it.
    tuning: dict[str, Any]  # The fields of `Tuning` that it sets.


GRAPHS = Feature("CUDA graphs", {})


def tuned_backend(
    setting: Setting, matrices: Quantization, winner: Outcome | None, self_check: SelfCheck | None
) -> tuple[TritonBackend | None, list[str]]:
    """The back end, unless even its plainest form fails, and why each feature was left out."""

    def problem(features: list[Feature]) -> str:
        limit = tolerance(setting, _tuning(features))
        return problem_with(partial(_build, setting, features), self_check, limit)

    kept, problems = _features(setting, matrices, winner), []
    if problem(kept):
        if found := problem([]):
            return None, [f"the Triton kernels {found}"]
        wanted, kept = kept, []
        for feature in wanted:
            if found := problem([*kept, feature]):
                problems.append(f"the {feature.name} {found}")
            else:
                kept.append(feature)
    backend = _build(setting, kept)
    if winner and backend.tuning.prefill == winner.prefill:
        backend.description += f", prefill by {winner.prefill} ({winner.teraflops:.0f} TFLOP/s)"
    return backend, problems


def tolerance(setting: Setting, tuning: Tuning) -> float:
    """For the relative error of logits. It is that of the coarsest rounding in a step."""
    if tuning.scaled_multiplies:
        return TOLERANCES["fp8 inputs"]
    numbers = "fp8 KV" if setting.kv_dtype == "fp8" else str(setting.dtype).removeprefix("torch.")
    return TOLERANCES[numbers]


def _features(setting: Setting, matrices: Quantization, winner: Outcome | None) -> list[Feature]:
    """Those that the card has and the model can use, the most valuable first."""
    found = [GRAPHS, Feature("shared prefixes", {"shared_prefixes": True})]
    if winner:
        found.append(Feature(f"prefill kernels ({winner.prefill})", {"prefill": winner.prefill}))
    if matrices != "none":
        found.append(Feature("widened multiplies", {"widened_multiplies": True}))
    if setting.has_fp8 and "fp8" in (matrices, setting.kv_dtype):
        found.append(Feature("FP8 conversions", {"fp8_conversions": True}))
    if setting.has_fp8 and matrices == "fp8" and setting.dtype.itemsize == 2:
        found.append(Feature("FP8 multiplies", {"scaled_multiplies": True}))
    return found


def _tuning(features: list[Feature]) -> Tuning:
    return replace(PLAINEST, **ChainMap(*(feature.tuning for feature in features)))


def _build(setting: Setting, features: list[Feature]) -> TritonBackend:
    formats = setting.dtype, setting.device, setting.kv_dtype
    return TritonBackend(*formats, _tuning(features), graphs=GRAPHS in features)
