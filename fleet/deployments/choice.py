"""Chooses the runtime and the options of a deployment, from its model and the workers' devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bus.cache_bytes import LLAMA_CPP_SLOTS
from bus.model_facts import ModelFacts
from bus.presence import CPU, Device, WorkerHeartbeat
from bus.runtimes import ACE, AUTO, model_options
from fleet.deployments.sizing import CONVERSATION_TOKENS, VLLM_FRACTION, Estimate, Sizing
from fleet.models import Deployment

Options = dict[str, Any]

# The ACE engine is the fastest on a CPU. On a GPU, vLLM and SGLang are the proven ones.
_ON_CPU = (ACE, "vllm", "sglang", "llamacpp")
_ON_GPU = ("vllm", "sglang", ACE, "llamacpp")
_WINDOW_MARGIN = 0.85  # an engine refuses to start with a window that its cache cannot hold


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One way to run a replica."""

    runtime: str
    options: Options  # those given, and those chosen
    worker: WorkerHeartbeat
    device: Device  # the smallest of those that it would span
    estimate: Estimate

    @property
    def gpus(self) -> int:
        return self.options.get("gpus") or 1


def model_problem(runtime: str, facts: ModelFacts, options: Mapping[str, Any]) -> str:
    """Why a runtime cannot serve a model with these options, as a clause after its name."""
    task, window = options.get("task") or facts.task, options.get("max_model_len") or 0
    if facts.is_gguf != (runtime == "llamacpp"):
        return "does not take GGUF files" if facts.is_gguf else "loads only GGUF files"
    if runtime == ACE and task in ("embed", "rerank"):
        return "serves no embedding or rerank models"
    if runtime == ACE and facts.ace_problem:
        return facts.ace_problem
    if facts.quantized and options.get("quantization", "none") not in ("none", facts.quantized):
        return f"cannot quantize a checkpoint that is already {facts.quantized}"
    if options.get("expert_parallel") and not facts.experts:
        return "has no experts to spread, since this model has none"
    if 0 < facts.max_model_len < window and "extra_args" not in options:
        return f"cannot go past the model's window of {facts.max_model_len:,} tokens"
    return ""


def choices(
    deployment: Deployment, runtime: str, facts: ModelFacts, workers: Sequence[WorkerHeartbeat]
) -> Iterator[Choice]:
    """Each way to run it with this runtime on these workers, whether it fits or not."""
    given = deployment.given_options
    base = model_options(runtime, facts, given.get("task")) | given
    is_auto = deployment.runtime == AUTO
    for worker in workers:
        devices = sorted(
            (each for each in worker.device_details if each.total_bytes and not each.problem),
            key=lambda each: -each.usable_bytes,
        )
        whole = [each for each in devices if not each.mig]
        counts = [given["gpus"]] if "gpus" in given else [1]
        if is_auto and "gpus" not in given and runtime != ACE:
            counts = sorted({2**power for power in range(5)} | {len(whole) or 1})
        for count in counts:
            spanned = (devices if count == 1 else whole)[:count]
            on_gpus = is_auto and spanned and spanned[0].name != CPU
            options = (_parallelism(runtime, facts, count, given) if on_gpus else {}) | base
            if len(spanned) < count or not _splits_evenly(runtime, facts, options):
                continue
            device = spanned[-1]
            if device.name == CPU and runtime == "vllm" and given.get("host_kv_tokens"):
                continue
            sharing = math.ceil(deployment.replicas / len(workers)) if device.name == CPU else 1
            sizing = Sizing(runtime, facts, options, device, max(sharing, 1))
            if is_auto:
                sizing = _with_window(_with_memory_fraction(_with_llama_cpp_cache(sizing)))
            yield Choice(
                runtime=runtime,
                options=dict(sizing.given),
                worker=worker,
                device=device,
                estimate=sizing.estimate(),
            )


def best(found: Sequence[Choice], facts: ModelFacts, given: Options) -> Choice:
    """Among those that fit, the first difference in `rank` decides. Else the nearest miss."""
    wanted = min(CONVERSATION_TOKENS, facts.max_model_len or CONVERSATION_TOKENS)

    def rank(choice: Choice) -> tuple[float, ...]:
        estimate, on_cpu = choice.estimate, choice.device.name == CPU
        if not estimate.fits:
            return 1, estimate.least_bytes / max(estimate.room_bytes, 1)
        is_sized = "kv_tokens" in given or not facts.attention
        return (
            0,
            on_cpu,
            choice.runtime == ACE and facts.reads_media,  # the ACE engine would read only text
            0 if is_sized else -min(estimate.max_model_len, wanted),
            choice.gpus,
            (_ON_CPU if on_cpu else _ON_GPU).index(choice.runtime),
            -estimate.kv_tokens,
        )

    return min(found, key=rank)


def _parallelism(runtime: str, facts: ModelFacts, gpus: int, given: Options) -> Options:
    """Tensor parallel as far as the heads divide, and pipeline stages for the rest."""
    if runtime in (ACE, "llamacpp"):
        return {"gpus": gpus} if runtime != ACE else {}
    stages = given.get("pipeline_parallel") or gpus // math.gcd(gpus, facts.heads or gpus, 64)
    options: Options = {"gpus": gpus, **({"pipeline_parallel": stages} if stages > 1 else {})}
    tensor = gpus // stages
    if tensor > 1 and facts.experts and facts.experts % tensor == 0:
        options["expert_parallel"] = True
    return options


def _splits_evenly(runtime: str, facts: ModelFacts, options: Options) -> bool:
    tensor, rest = divmod(options.get("gpus") or 1, options.get("pipeline_parallel") or 1)
    return runtime == "llamacpp" or (not rest and facts.heads % tensor == 0)


def _with_memory_fraction(sizing: Sizing) -> Sizing:
    """vLLM claims its fraction of a GPU whatever it uses, so a small model is given a small one."""
    given, device = sizing.given, sizing.device
    if sizing.runtime != "vllm" or device.name == CPU or "memory_fraction" in given:
        return sizing
    percent = min(round(VLLM_FRACTION * 100), 98 * device.usable_bytes // device.total_bytes)
    if "kv_tokens" in given or given.get("task") in ("embed", "rerank"):
        tokens = given.get("kv_tokens") or min(sizing.cache.max_model_len, CONVERSATION_TOKENS)
        percent = min(percent, 100 * sizing.bytes_for(tokens) // device.total_bytes + 2)
    return sizing.with_options(memory_fraction=max(percent, 1) / 100)


def _with_llama_cpp_cache(sizing: Sizing) -> Sizing:
    """Left alone, its slots share one window, and all their requests fail when that is full."""
    given, cache = sizing.given, sizing.cache
    is_open = sizing.runtime == "llamacpp" and "kv_tokens" not in given
    if not is_open or given.get("task") != "generate" or not sizing.facts.attention:
        return sizing
    slots = given.get("max_running") or LLAMA_CPP_SLOTS
    tokens = min(
        slots * (cache.max_model_len or CONVERSATION_TOKENS), sizing.tokens_in_free_memory()
    )
    return sizing.with_options(kv_tokens=tokens)


def _with_window(sizing: Sizing) -> Sizing:
    """Cuts the window to what the cache holds."""
    if sizing.runtime not in ("vllm", "sglang") or "max_model_len" in sizing.given:
        return sizing
    tokens = sizing.estimate().kv_tokens
    if tokens >= sizing.facts.max_model_len:
        return sizing
    window = tokens if "kv_tokens" in sizing.given else int(tokens * _WINDOW_MARGIN) // 1024 * 1024
    return sizing.with_options(max_model_len=window) if window else sizing
