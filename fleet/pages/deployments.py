"""The pages of deployments: deploy, watch, read logs, scale, restart and stop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST
from kombu.exceptions import OperationalError as BrokerError

from bus.catalog import DType, Eviction, KVDType, Quantization, Task
from bus.link import BusError
from bus.runtimes import RUNTIMES
from fleet.catalog.publish import config_transaction
from fleet.deployments import actions
from fleet.endpoints.status import Endpoint, Presence, Replica, endpoints, overall_state, replicas
from fleet.models import Deployment, ModelAlias
from fleet.pages.editor import Editor, Routes, Unaccepted, announce, require_accepted
from fleet.pages.forms import Form, Input
from fleet.pages.listing import names, page_of
from fleet.serializers.deployments import DeploymentSerializer
from fleet.serializers.fields import Name
from fleet.serializers.options import DEFAULTS, chosen, options_of
from fleet.serializers.warnings import likely_typo, listed

_DEPLOYMENTS = Deployment.objects.select_related("destination")
_WITH_ALIASES = _DEPLOYMENTS.prefetch_related("destination__rules__model_alias")


def _choices(literal: Any) -> dict[str, str]:
    """Select choices for a Literal. Its first value is the default, and is posted as ""."""
    default, *others = get_args(literal)
    return {"": default} | {name: name for name in others}


def _number(name: str, label: str, meaning: str, unset: str = "") -> Input:
    return Input(name, label, meaning, "number", unset or str(DEFAULTS[name]))


_OPTIONS = (
    Input("task", "Task", kind="select", choices={"": "auto"} | {t: t for t in get_args(Task)}),
    _number("kv_tokens", "KV cache", "Tokens for each replica.", "From free memory"),
    _number("kv_fraction", "Part of free memory", "Sizes a KV cache left blank.", "By device"),
    _number("host_kv_tokens", "Host tier", "Tokens kept in host memory.", "Off"),
    _number("disk_kv_tokens", "Disk tier", "Writes prompts' tokens and KV to disk.", "Off"),
    _number("pinned_share", "Pinned share", "Of the KV cache, for pins."),
    _number("protected_share", "Protected share", "For static prefixes that recur."),
    _number("prefill_replicas", "Prefill replicas", "These prefill, the rest decode.", "No split"),
    _number("max_model_len", "Window", "The most tokens in one request.", "The model's"),
    _number("max_running", "Running requests", "The most at once.", "Default"),
    _number("gpus", "GPUs", "That each replica spans.", "1"),
    _number("memory_fraction", "Memory fraction", "Of its device, up to 1.", "Default"),
    Input("eviction", "Eviction", kind="select", choices=_choices(Eviction)),
    Input("dtype", "Precision", kind="select", choices=_choices(DType)),
    Input("quantization", "Quantization", kind="select", choices=_choices(Quantization)),
    Input("kv_dtype", "KV precision", kind="select", choices=_choices(KVDType)),
    Input("speculation", "Speculative decoding", kind="select", choices={"": "on", "False": "off"}),
    Input("tool_parser", "Tool call parser", "Needed for tool calls.", placeholder="hermes"),
    Input("reasoning_parser", "Reasoning parser", placeholder="qwen3"),
    Input("eager", "Skip compilation", "Starts sooner, and runs slower.", "checkbox"),
)
_OPTION_NAMES = [option.name for option in _OPTIONS]
_IDLE_SECONDS = Input(
    "idle_seconds",
    "Sleep after",
    "Seconds with no request. The next one wakes it, and it takes turns with other models.",
    "number",
    "Never",
)
_REPLICAS = Input("replicas", "Replicas", "A GPU each, or a share of the cores.", "number", "1")


@dataclass(frozen=True)
class DeploymentRow:
    deployment: Deployment
    replicas: list[Replica]
    endpoints: list[Endpoint]  # the whole fleet's

    @property
    def state(self) -> str:
        """That of the replicas' processes. If all are ready, that of one which gets no requests."""
        state = overall_state(self.replicas)
        shown = (replica.state for replica in self.shown_replicas)
        return next((each for each in shown if each != state), state) if state == "ready" else state

    @property
    def shown_replicas(self) -> list[Replica]:
        """A ready replica to which gateways send nothing takes its endpoint's state."""
        unused = {e.url: e for e in self.endpoints if not e.routable and e.state != "checking"}
        return [
            replace(each, state=unused[each.url].state, detail=unused[each.url].detail)
            if each.state == "ready" and each.url in unused
            else each
            for each in self.replicas
        ]

    @property
    def ready(self) -> int:
        return sum(replica.state == "ready" for replica in self.shown_replicas)

    @property
    def runtime(self) -> str:
        return RUNTIMES[self.deployment.runtime].title


def index(request: HttpRequest) -> HttpResponse:
    page, presence = page_of(request, _WITH_ALIASES.order_by("destination__name")), Presence.now()
    known = endpoints(presence)
    rows = [DeploymentRow(each, replicas(each, presence), known) for each in page]
    context = {"section": "deployments", "page": page, "rows": rows}
    return render(request, "deployments/index.html", context)


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    deployment, presence = get_object_or_404(_WITH_ALIASES, pk=pk), Presence.now()
    numbers = {str(number): number for number in range(deployment.replicas)}
    replica = numbers.get(request.GET.get("replica", ""), 0)
    try:
        lines = actions.log_lines(deployment, replica)
    except BusError:
        lines = ("Redis cannot be reached, so neither can the log.",)
    context = {
        "section": "deployments",
        "row": DeploymentRow(deployment, replicas(deployment, presence), endpoints(presence)),
        "options": chosen(deployment.options),
        "replica": replica,
        "scale": Form([_REPLICAS], {"replicas": deployment.replicas}),
        "engine": deployment.engine_name(replica),
        "log": "\n".join(lines),
    }
    return render(request, "deployments/detail.html", context)


@require_POST
def scale(request: HttpRequest, pk: int) -> HttpResponse:
    """Scale, Stop and Start. Scale is a form of one input, and may meet a conflict like any."""
    try:
        with config_transaction():
            deployment = get_object_or_404(_DEPLOYMENTS, pk=pk)
            form = Form([_REPLICAS], {"replicas": deployment.replicas}, request.POST)
            change = form.payload(defaults=deployment)
            if "start" in request.POST:
                change = {"replicas": deployment.replicas or deployment.starting_replicas}
            serializer = DeploymentSerializer(deployment, change, partial=True)
            errors = form.errors() or ({} if serializer.is_valid() else serializer.errors)
            if not errors:
                _save_count(request, deployment, serializer)
    except Unaccepted as stop:
        context = {"section": "deployments", "target": deployment, "warnings": stop.warnings}
        return render(request, "deployments/stop.html", context)
    if errors:
        messages.error(request, f"Replicas: {errors['replicas'][0]}")
    elif not change:
        messages.info(request, f"Nothing was changed. The replica count is {deployment.replicas}.")
    elif count := deployment.replicas:
        announce(request, f"Scaling {deployment} to {count} replica{'s' * (count > 1)}.")
    else:
        announce(request, f"Stopping {deployment}. Its running requests finish first.")
    return redirect("deployments-detail", pk)


def _save_count(request: HttpRequest, deployment: Deployment, change: DeploymentSerializer) -> None:
    """Raises Unaccepted for a stop that affects a model, until its page has said so."""
    before, was_running = Routes(), deployment.replicas > 0
    change.save()
    aliases = deployment.destination.aliases
    if was_running and deployment.replicas == 0 and aliases:
        no_fallback = f"It will no longer be there as a fallback for {listed(aliases)}."
        require_accepted(request, before.differences(Routes()) or [no_fallback])


@require_POST
def restart(request: HttpRequest, pk: int) -> HttpResponse:
    deployment = get_object_or_404(_DEPLOYMENTS, pk=pk)
    try:
        if actions.restart(deployment):
            messages.success(request, f"Restarting {deployment}, one replica at a time.")
        else:
            messages.warning(request, f"No live worker runs {deployment}, so nothing restarts.")
    except (BusError, BrokerError):
        messages.error(request, "Redis cannot be reached. Try again once it is back.")
    return redirect("deployments-detail", pk)


class FlatDeploymentSerializer(DeploymentSerializer):
    """Flattens `options` into top-level form fields, and can also route an alias."""

    model_alias = Name(write_only=True, required=False)

    def to_representation(self, instance: Deployment) -> dict[str, Any]:
        return super().to_representation(instance) | chosen(instance.options)

    @property
    def errors(self) -> Any:
        errors = dict(super().errors)
        of_options = errors.pop("options", {})
        return errors | of_options

    def create(self, validated_data: dict[str, Any]) -> Deployment:
        name = validated_data.pop("model_alias", None)
        deployment = super().create(validated_data)
        if name:
            alias = ModelAlias.objects.get_or_create(name=name)[0]
            alias.rules.create(destination=deployment.destination)
        return deployment


class DeploymentEditor(Editor):
    noun = "deployment"
    section = "deployments"
    objects = _DEPLOYMENTS
    serializer = FlatDeploymentSerializer
    template = "deployments/form.html"
    removal_effect = "Its engines finish their running requests, and stop. Their caches are lost."

    def inputs(self, target: Deployment | None) -> Sequence[Input]:
        source = "A Hugging Face id, or a full path on the worker. For llama.cpp, a GGUF."
        runtimes = {name: runtime.title for name, runtime in RUNTIMES.items()}
        workers = {"": "Any that can run it"} | {w.name: w.name for w in Presence.now().workers}
        alias = "What clients will ask for. Blank adds no rule yet."
        naming = [
            Input("name", "Name", "Also names its destination.", "text", "smol", required=True),
            Input("model_alias", "Alias", alias, suggestions=names(ModelAlias)),
        ]
        return [
            *([] if target else naming),
            Input("model", "Model", source, "text", "HuggingFaceTB/SmolLM2-360M-Instruct", True),
            Input("runtime", "Runtime", "A worker must allow it.", "select", choices=runtimes),
            _REPLICAS,
            _IDLE_SECONDS,
            Input("worker", "Worker", kind="select", choices=workers),
            *_OPTIONS,
        ]

    def payload(self, target: Deployment | None, form: Form) -> dict[str, object]:
        """REST replaces all of `options`, so the edited ones are merged into those stored."""
        body = super().payload(target, form)
        if edited := {name: body.pop(name) for name in _OPTION_NAMES if name in body}:
            options = (target.options if target else {}) | edited
            body["options"] = {name: value for name, value in options.items() if value is not None}
        return body

    def warnings(self, target: Deployment | None, change: dict[str, Any]) -> list[str]:
        found = likely_typo(ModelAlias, change.get("model_alias"))
        live = Presence.now().workers
        runtime = change.get("runtime")
        if runtime and live and not any(runtime in worker.runtimes for worker in live):
            found.append(f"No live worker can run {RUNTIMES[runtime].title}, so it will wait.")
        return found

    def context(self, target: Deployment | None) -> dict[str, Any]:
        taken = {runtime: options_of(runtime) for runtime in RUNTIMES}
        return {"option_names": _OPTION_NAMES, "runtime_options": taken}

    def created(self, target: Deployment) -> HttpResponse:
        return redirect("deployments-detail", target.pk)
