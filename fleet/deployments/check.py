"""Says whether a deployment fits, what was chosen for it, and why."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bus.model_facts import ModelFacts, ModelReport
from bus.presence import CPU, WorkerHeartbeat
from bus.runtimes import ACE, AUTO, RUNTIMES, build_title, model_options
from fleet.deployments.choice import Choice, best, choices, model_problem
from fleet.deployments.options import non_default, option_problems
from fleet.deployments.sizing import CONVERSATION_TOKENS, Sizing
from fleet.models import Deployment


@dataclass(frozen=True, kw_only=True)
class Check:
    fits: bool = False
    runtime: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # those given, and those chosen
    weight_bytes: int | None = None
    kv_tokens: int | None = None
    max_model_len: int | None = None
    warm_conversations: int | None = None
    needed_bytes: int | None = None
    worker: str | None = None
    detail: str
    notes: list[str] = field(default_factory=list)


def check(
    deployment: Deployment, live: Sequence[WorkerHeartbeat], reports: Mapping[str, ModelReport]
) -> Check:
    """`reports` holds what workers read of its model, by their names."""
    named = None if deployment.runtime == AUTO else deployment.runtime
    facts = next((report.facts for report in reports.values() if report.facts), None)
    if facts is None:
        detail = _unread(deployment, live, reports)
        return Check(runtime=named, options=deployment.given_options, detail=detail)
    lacking = workers_without_model(deployment, reports)
    workers = [each for each in candidates(deployment, live) if each.name not in lacking]
    found: list[Choice] = []
    refusals = []
    for runtime in [named] if named else RUNTIMES:
        able = [each for each in workers if deployment.may_run_with(runtime, each)]
        if refusal := _refusal(deployment, runtime, facts, able):
            refusals.append(f"{build_title(runtime)} {refusal}.")
        elif ways := list(choices(deployment, runtime, facts, able)):
            found += ways
        else:
            refusals.append(_no_devices(deployment, runtime, facts))
    given = deployment.given_options
    if found:
        return _of_choice(deployment, facts, best(found, facts, given), workers)
    return Check(
        runtime=named,
        options=model_options(named or "", facts, given.get("task")) | given,
        weight_bytes=facts.weight_bytes,
        max_model_len=facts.max_model_len or None,
        detail=" ".join(["It cannot run here.", *refusals]),
    )


def candidates(deployment: Deployment, live: Sequence[WorkerHeartbeat]) -> list[WorkerHeartbeat]:
    return [each for each in live if deployment.worker in ("", each.name)]


def workers_without_model(deployment: Deployment, reports: Mapping[str, ModelReport]) -> list[str]:
    """The workers that lack the model's folder, if another worker has it."""
    failed = sorted(name for name, report in reports.items() if not report.facts)
    return failed if deployment.is_on_disk and len(failed) < len(reports) else []


def _unread(
    deployment: Deployment, live: Sequence[WorkerHeartbeat], reports: Mapping[str, ModelReport]
) -> str:
    if reports:
        worker = min(reports)
        return f"Worker {worker} cannot read the model. {reports[worker].problem}"
    if candidates(deployment, live):
        return (
            "No worker read the model in time. Check that workers reach its files, and try again."
        )
    which = f"Worker {deployment.worker} is not live" if deployment.worker else "No worker is live"
    return f"{which}, so the model cannot be read. Start one with `ace-fleet worker`."


def _refusal(
    deployment: Deployment, runtime: str, facts: ModelFacts, able: Sequence[WorkerHeartbeat]
) -> str:
    options = non_default(deployment.options, runtime)
    if problem := model_problem(runtime, facts, options):
        return problem
    if foreign := option_problems(runtime, options):
        return f"does not take this {' or '.join(f'`{name}`' for name in foreign)}"
    return "" if able else f"needs a worker that {deployment.requirement(runtime)}"


def _no_devices(deployment: Deployment, runtime: str, facts: ModelFacts) -> str:
    options, title = deployment.given_options, build_title(runtime)
    gpus, stages = options.get("gpus") or 1, options.get("pipeline_parallel") or 1
    if gpus > stages and facts.heads % (gpus // stages):
        return f"{title} cannot share the model's {facts.heads} heads among {gpus // stages} GPUs."
    count = max(gpus, stages)
    if count == 1 and runtime == "vllm" and options.get("host_kv_tokens"):
        return f"{title} has a host tier only on a GPU. Remove `host_kv_tokens`."
    return (
        f"{title} has no worker with {f'{count} whole GPUs' if count > 1 else 'a usable device'}."
    )


def _of_choice(
    deployment: Deployment, facts: ModelFacts, choice: Choice, workers: Sequence[WorkerHeartbeat]
) -> Check:
    estimate = choice.estimate
    sentences = _fitting(choice) if estimate.fits else _too_large(deployment, facts, choice)
    return Check(
        fits=estimate.fits,
        runtime=choice.runtime,
        options=choice.options,
        weight_bytes=estimate.weight_bytes,
        kv_tokens=estimate.kv_tokens if estimate.fits else 0,
        max_model_len=(estimate.max_model_len if estimate.fits else facts.max_model_len) or None,
        warm_conversations=estimate.conversations if estimate.fits else 0,
        needed_bytes=max(estimate.needed_bytes, estimate.least_bytes),
        worker=choice.worker.name,
        detail=" ".join(sentences),
        notes=[*_model_notes(facts, choice), *_fleet_notes(deployment, choice, workers)],
    )


def _fitting(choice: Choice) -> Iterator[str]:
    estimate = choice.estimate
    yield f"It fits: {_where(choice)}, with {_size(estimate.weight_bytes)} of weights."
    if not estimate.kv_tokens or choice.options.get("task") in ("embed", "rerank"):
        return
    count, length = estimate.conversations, estimate.conversation_tokens
    yield (
        f"Each replica caches about {estimate.kv_tokens:,} tokens, which keeps {count:,} "
        f"conversation{'s' * (count != 1)} of {length:,} tokens warm."
    )
    if length < CONVERSATION_TOKENS:
        yield f"Its window is too short for one of {CONVERSATION_TOKENS:,}."
    if more := (choice.options.get("host_kv_tokens") or 0) // length:
        yield f"Its host tier holds {more:,}."


def _too_large(deployment: Deployment, facts: ModelFacts, choice: Choice) -> Iterator[str]:
    estimate, options = choice.estimate, choice.options
    needed = max(estimate.least_bytes, estimate.needed_bytes)
    yield (
        f"It does not fit: {_where(choice)} would need {_size(needed)} of each device, and gets "
        f"{_size(estimate.room_bytes)}. The weights are {_size(estimate.weight_bytes)}."
    )
    sizes = ("kv_tokens", "max_model_len", "memory_fraction")
    ways = [f"another `{name}`" for name in sizes if name in deployment.given_options]
    if choice.device.name != CPU and choice.runtime != ACE:
        ways.append("a worker with more GPUs" if deployment.runtime == AUTO else "more `gpus`")
    if not facts.quantized and options.get("quantization", "none") == "none":
        ways.append("a quantized checkpoint")
    yield f"Try {', '.join(ways)}{' or ' * bool(ways)}a smaller model."


def _model_notes(facts: ModelFacts, choice: Choice) -> Iterator[str]:
    options, runtime = choice.options, choice.runtime
    if not facts.has_weights:
        yield "No weight files were found, so their size is an estimate from the config."
    if not facts.attention and options.get("task") == "generate":
        yield "Its config describes no KV cache that can be sized."
    if facts.has_own_code and runtime in ("vllm", "sglang"):
        yield "It comes with code of its own, which runs only with --trust-remote-code."
    if Sizing(runtime, facts, options, choice.device).widens_weights:
        yield "On a CPU, an FP8 cache makes the ACE engine slower, and its weights larger."
    if facts.reads_media and runtime == ACE:
        yield "The ACE engine serves only this model's text."
    if facts.has_token_types and runtime == "llamacpp" and options.get("task") == "rerank":
        yield (
            "llama.cpp ignores the token types by which this model tells a document from the "
            "query, so it ranks poorly. Deploy the original checkpoint on vLLM."
        )
    if options.get("task") == "generate":
        yield from _chat_notes(facts, choice)


def _chat_notes(facts: ModelFacts, choice: Choice) -> Iterator[str]:
    options, runtime = choice.options, choice.runtime
    if not facts.has_template and not facts.tool_parser:
        yield "It has no chat template, so it serves completions but no chat."
    elif facts.has_template and not facts.template_has_tools:
        yield "Its chat template shows the model no tools, so it makes no tool calls."
    elif runtime == "vllm" and "tool_parser" not in options:
        yield "Its format of tool calls is not known. Set `tool_parser` to use tools."


def _fleet_notes(
    deployment: Deployment, choice: Choice, workers: Sequence[WorkerHeartbeat]
) -> Iterator[str]:
    if choice.device.name == CPU or not choice.estimate.fits:
        return
    needed = choice.estimate.needed_bytes
    places = sum(
        sum(device.usable_bytes // needed for device in worker.device_details) // choice.gpus
        for worker in workers
        if deployment.may_run_with(choice.runtime, worker)
    )
    if places < deployment.replicas:
        yield f"The workers have room for only {places} of its {deployment.replicas} replicas."


def _where(choice: Choice) -> str:
    device = choice.device
    hardware = "the CPU" if device.name == CPU else f"{choice.gpus} × {device.product or 'GPU'}"  # noqa: RUF001
    return f"{build_title(choice.runtime)} on {hardware} of worker {choice.worker.name}"


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
