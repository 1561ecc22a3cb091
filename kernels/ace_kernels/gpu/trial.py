"""Time the ways to attend to long chunks on this card, and keep the fastest that is right."""

import hashlib
import json
import logging
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import triton

from ace_kernels.gpu.attention_case import AttentionCase, Setting
from ace_kernels.gpu.isolation import CallError, Isolated
from ace_kernels.gpu.layer_attention import MIN_GATHERED_ROWS
from ace_kernels.gpu.tiles import tiling, without_fp8_conversions
from ace_kernels.gpu.tuning import Prefill, Tuning
from ace_kernels.pools import synchronize
from ace_kernels.reference import ReferenceBackend

CANDIDATE_SECONDS = 90  # To start a process, compile and run. Past it, a candidate has hung.
TOLERANCE = 0.02  # Attention alone rounds by under a third of this in bfloat16.

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Workload:
    """Chunks as (start, end). Each has a new length, as in service, where cuDNN plans for each."""

    checked: tuple[tuple[int, int], ...] = ((0, MIN_GATHERED_ROWS + 3), (1001, 1001 + 515))
    timed: tuple[tuple[int, int], ...] = tuple((4000 + 17 * n, 8096 + 9 * n) for n in range(5))


@dataclass(frozen=True, slots=True)
class Outcome:
    prefill: Prefill
    teraflops: float = 0.0  # A second. It is 0 for a candidate that failed.
    problem: str = ""


def candidates(setting: Setting, capability: tuple[int, int]) -> list[Prefill]:
    """The first is what the back end uses without a trial."""
    dim = setting.shape.head_dim
    empty = ReferenceBackend(setting.dtype, "meta", setting.kv_dtype).new_pool(setting.shape, 0)
    cut = tiling(empty, short=False)
    shifts = empty.is_fp8 and capability < (8, 9)
    usual, half = (without_fp8_conversions(cut) if shifts else cut).tokens, max(cut.tokens // 2, 16)
    is_hopper = capability >= (9, 0)  # Older cards lack the registers for the larger blocks.
    found = [Prefill("paged", usual, 3)]
    if setting.dtype.itemsize == 2:
        found.append(Prefill("paged", min(usual, half), 4))
    if is_hopper:
        found.append(Prefill("paged", usual, 2))
    if setting.dtype.itemsize == 2 and dim in (64, 128, 256):
        found.append(Prefill("gathered", cut.tokens if is_hopper else 16, 3))
        if is_hopper and dim <= 128:
            found.append(Prefill("gathered", 2 * cut.tokens, 3))
        found += [Prefill("flash"), Prefill("cudnn")]
    return found


def measure(setting: Setting, prefill: Prefill, workload: Workload) -> Outcome:
    tuning = Tuning(prefill, fp8_conversions=setting.has_fp8)
    case = partial(AttentionCase, setting, tuning)
    with torch.cuda.device(setting.device if setting.device != "cpu" else -1):
        for span in (*workload.checked, workload.timed[0]):  # These also compile the kernels.
            error = case(*span).error()
            if not error <= TOLERANCE:
                return Outcome(prefill, problem=f"differs from the reference by {error:.2g}")
        rates = [_flops_a_second(case(*span), setting) for span in workload.timed[1:]]
    return Outcome(prefill, statistics.median(rates) / 1e12)


def _flops_a_second(case: AttentionCase, setting: Setting) -> float:
    """Over one step's calls, with the time that the host takes to launch them."""
    on_device = synchronize(torch.empty(0, device=setting.device))
    start = time.perf_counter()
    case.run(setting.shape.layers)
    synchronize(on_device)
    return case.flops * setting.shape.layers / (time.perf_counter() - start)


def run_trial(setting: Setting, tried: Sequence[Prefill], workload: Workload) -> list[Outcome]:
    """Candidates run in another process, so one that crashes or hangs costs only itself."""
    outcomes = []
    with Isolated() as child:
        for prefill in tried:
            try:
                outcome = child.call(
                    partial(measure, setting, prefill, workload), CANDIDATE_SECONDS
                )
            except CallError as error:
                outcome = Outcome(prefill, problem=str(error))
            log.info(
                "Prefill attention, %s: %s",
                prefill,
                outcome.problem or f"{outcome.teraflops:.0f} TFLOP/s",
            )
            outcomes.append(outcome)
    return outcomes


def fastest_prefill(setting: Setting, folder: Path) -> Outcome | None:
    """The winner that `folder` records for this card and code, or else that of a new trial."""
    tried = candidates(setting, setting.capability)
    record = folder / f"prefill-{_digest(setting)}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):  # No record, or a damaged one.
        kept = json.loads(record.read_bytes())
        named = {str(prefill): prefill for prefill in tried}
        return Outcome(named[kept["fastest"]], float(kept["teraflops"][kept["fastest"]]))
    outcomes = run_trial(setting, tried, Workload())
    best = max(outcomes, key=lambda outcome: outcome.teraflops)
    if best.problem:
        return None  # Nothing is recorded, since the card may only have been full.
    results = {
        "fastest": str(best.prefill),
        "teraflops": {str(each.prefill): each.teraflops for each in outcomes if not each.problem},
        "problems": {str(each.prefill): each.problem for each in outcomes if each.problem},
    }
    with suppress(OSError):
        record.write_text(json.dumps(results, indent=2))
    return best


def _digest(setting: Setting) -> str:
    card = "cpu" if setting.device == "cpu" else torch.cuda.get_device_name(setting.device)
    facts = (
        card,
        torch.__version__,
        triton.__version__,
        setting.dtype,
        setting.kv_dtype,
        setting.shape,
    )
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(repr(facts).encode() + sources).hexdigest()[:16]
