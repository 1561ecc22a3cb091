"""Attention alone: its error, and its speed against the card's limits."""

from dataclasses import replace
from functools import partial

from ace_kernels.gpu import trial
from ace_kernels.gpu.attention_case import LAYERS, AttentionCase
from ace_kernels.gpu.tuning import Prefill, Tuning
from ace_kernels.quantization import KVDType
from workers.engine.gpu_check.limits import BYTES_A_SECOND, FLOPS_A_SECOND
from workers.engine.gpu_check.rig import Rig, Rows, require_agreement

PREFILL_COLUMNS = ("Candidate", "TFLOP/s", "Share of the limit")
DECODE_COLUMNS = ("KV", "Streams", "Context", "Shared", "Error", "µs", "Share of a copy's speed")


def prefill(rig: Rig, candidate: Prefill) -> Rows:
    """One candidate of the start-up trial."""
    outcome = trial.measure(rig.setting(rig.timed), candidate, rig.sizes.trial)
    if outcome.problem:
        raise ArithmeticError(outcome.problem)
    rig.figures[str(candidate)] = outcome.teraflops
    share = outcome.teraflops * 1e12 / rig.figures[FLOPS_A_SECOND]
    yield str(candidate), f"{outcome.teraflops:,.0f}", f"{share:.0%}"


def decode(rig: Rig, kv_dtype: KVDType) -> Rows:
    """For one layer. A random model's logits would hide an error over so long a context."""
    setting, sizes = rig.setting(rig.timed, kv_dtype), rig.sizes
    shape, tuning = setting.shape, Tuning(fp8_conversions=setting.has_fp8)
    token_bytes = (
        2 * shape.kv_heads * shape.head_dim * (1 if kv_dtype == "fp8" else rig.dtype.itemsize)
    )
    for streams, context, shared, read_once in (
        (1, sizes.long_context, 0, True),
        (sizes.streams[1], sizes.context, 0, True),
        (sizes.sharing_streams, sizes.context + sizes.steps, sizes.context, True),
        (sizes.sharing_streams, sizes.context + sizes.steps, sizes.context, False),
    ):
        tuning = replace(tuning, shared_prefixes=read_once)
        case = AttentionCase(setting, tuning, context - 1, context, streams, shared)
        error, seconds = case.error(), rig.kernel_seconds(partial(case.run, LAYERS)) / LAYERS
        distinct = shared + streams * (context - shared)
        share = distinct * token_bytes / seconds / rig.figures[BYTES_A_SECOND]
        sharing = f"{shared:,}" if read_once else f"{shared:,}, read by each"
        figures = f"{error:.1e}", f"{seconds * 1e6:,.0f}", f"{share:.0%}"
        yield kv_dtype, str(streams), f"{context:,}", sharing, *figures
        require_agreement(error, trial.TOLERANCE)
