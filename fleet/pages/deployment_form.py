"""The form that deploys a model, and the check that it shows while it is filled in."""

import shlex
from collections.abc import Sequence
from typing import Any, get_args

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from bus.catalog import DType, Eviction, KVDType, Quantization, Task
from bus.link import BusError
from bus.runtimes import ACE, AUTO, RUNTIMES
from fleet.deployments.options import defaults, non_default, options_of
from fleet.deployments.resolver import check_now
from fleet.endpoints.status import NO_REDIS, Presence
from fleet.models import Deployment, ModelAlias
from fleet.pages.editor import Editor
from fleet.pages.forms import Form, Input
from fleet.pages.listing import names
from fleet.serializers.deployments import DeploymentSerializer, DraftSerializer
from fleet.serializers.fields import Name
from fleet.serializers.warnings import likely_typo

REPLICAS = Input("replicas", "Replicas", "A GPU each, or a share of the cores.", "number", "1")

_IDLE_SECONDS = Input(
    "idle_seconds",
    "Sleep after",
    "Seconds with no request. The next one wakes it, and it takes turns with other models.",
    "number",
    "Never",
)
_SWITCH = {"": "default", "True": "on", "False": "off"}


def _select(name: str, label: str, literal: Any, meaning: str = "") -> Input:
    """The Literal's first value is the default, and is posted as ""."""
    default, *others = get_args(literal)
    return Input(name, label, meaning, "select", choices={"": default} | {n: n for n in others})


def _number(name: str, label: str, meaning: str, unset: str = "") -> Input:
    return Input(name, label, meaning, "number", unset or str(defaults(ACE)[name]))


_TASKS = {"": "from the model"} | {task: task for task in get_args(Task)}
_PARSER = "From the model. Type none to turn it off."
_ONLY_IF_ALLOWED = "Only on a worker started with --allow-extra-args."
_GROUPS = {
    "Model": (
        Input("task", "Task", kind="select", choices=_TASKS),
        _number("max_model_len", "Window", "The most tokens in one request.", "The model's"),
        _select("dtype", "Precision", DType),
        _select("quantization", "Quantization", Quantization, "Not for a quantized checkpoint."),
        Input("tool_parser", "Tool call parser", _PARSER),
        Input("reasoning_parser", "Reasoning parser", _PARSER),
        Input(
            "lora_adapters",
            "LoRA adapters",
            "One on each line, as name=hub id or path. Each is a model of its own.",
            "prose",
            "sql=acme/qwen3-sql-lora",
        ),
        Input("chat_template", "Chat template", "Jinja, in place of the model's own.", "prose"),
    ),
    "Cache": (
        _number("kv_tokens", "KV cache", "Tokens for each replica.", "From free memory"),
        _select("kv_dtype", "KV precision", KVDType, "fp8 holds twice the tokens."),
        _number("kv_fraction", "Part of free memory", "Sizes a KV cache left blank.", "By device"),
        _number("memory_fraction", "Memory fraction", "Of its device, up to 1.", "Default"),
        _number("host_kv_tokens", "Host tier", "Tokens kept in host memory.", "Off"),
        _number("disk_kv_tokens", "Disk tier", "Writes prompts' tokens and KV to disk.", "Off"),
        _number("pinned_share", "Pinned share", "Of the KV cache, for pins."),
        _number("protected_share", "Protected share", "For static prefixes that recur."),
        _select("eviction", "Eviction", Eviction),
    ),
    "Speed": (
        _number("gpus", "GPUs", "That each replica spans.", "1"),
        _number("pipeline_parallel", "Pipeline stages", "Among which its GPUs are shared.", "1"),
        Input("expert_parallel", "Expert parallel", kind="select", choices=_SWITCH),
        _number("max_running", "Running requests", "The most at once.", "Default"),
        _number("prefill_replicas", "Prefill replicas", "The rest decode.", "No split"),
        Input("speculation", "Speculative decoding", kind="select", choices=_SWITCH),
        Input("draft_model", "Draft model", "A small model, or an EAGLE head."),
        _number("draft_tokens", "Draft tokens", "In each step.", "Default"),
        Input("eager", "Skip compilation", "Starts sooner, and runs slower.", "checkbox"),
    ),
    "Program": (
        Input("build", "Build", "As in the worker's --runtime vllm@BUILD=PATH."),
        Input("extra_args", "Extra arguments", _ONLY_IF_ALLOWED, "prose", "--trust-remote-code"),
        Input(
            "env",
            "Environment",
            f"NAME=value on each line. They are never shown again. {_ONLY_IF_ALLOWED}",
            "secrets",
            replaces="encrypted_env",
        ),
    ),
}
_OPTIONS = [option for group in _GROUPS.values() for option in group]
_OPTION_NAMES = [option.name for option in _OPTIONS]


def as_typed(options: dict[str, Any]) -> dict[str, Any]:
    """Options as the form spells them."""
    adapters = [f"{name}={source}" for name, source in options.get("lora_adapters", {}).items()]
    texts = {
        "lora_adapters": "\n".join(adapters),
        "extra_args": shlex.join(options.get("extra_args", ())),
    }
    return options | {name: text for name, text in texts.items() if text}


def shown_options(options: dict[str, Any], given: dict[str, Any]) -> list[tuple[str, str, bool]]:
    """Each option's name, its value in a few words, and whether it was chosen for the user."""

    def words(name: str, value: Any) -> str:
        if name == "chat_template":
            return f"{len(value):,} characters"
        return str(value).lower() if isinstance(value, bool) else str(value).replace("\n", ", ")

    return [(n, words(n, value), n not in given) for n, value in as_typed(options).items()]


class FlatDeploymentSerializer(DeploymentSerializer):
    """Flattens `options` into top-level form fields, and can also route an alias."""

    model_alias = Name(write_only=True, required=False)

    def to_representation(self, instance: Deployment) -> dict[str, Any]:
        options = as_typed(non_default(instance.options, instance.runtime))
        return super().to_representation(instance) | options

    @property
    def errors(self) -> Any:
        return _flat(super().errors)

    def create(self, validated_data: dict[str, Any]) -> Deployment:
        name = validated_data.pop("model_alias", None)
        deployment = super().create(validated_data)
        adapters = deployment.given_options.get("lora_adapters", {})
        for each in dict.fromkeys([name, *adapters]) if name else ():
            alias = ModelAlias.objects.get_or_create(name=each)[0]
            alias.rules.create(destination=deployment.destination)
        return deployment


def _flat(errors: Any) -> dict[str, Any]:
    own = {name: errors[name] for name in errors if name != "options"}
    return {**own, **errors.get("options", {})}


class DeploymentEditor(Editor):
    noun = "deployment"
    section = "deployments"
    objects = Deployment.objects.select_related("destination")
    serializer = FlatDeploymentSerializer
    template = "deployments/form.html"
    removal_effect = "Its engines finish their running requests, and stop. Their caches are lost."

    def inputs(self, target: Deployment | None) -> Sequence[Input]:
        source = "A Hugging Face id, or a full path on the worker. For llama.cpp, a GGUF."
        runtimes = {AUTO: "Automatic"} | {name: each.title for name, each in RUNTIMES.items()}
        workers = {"": "Any that can run it"} | {w.name: w.name for w in Presence.now().workers}
        alias = "What clients will ask for. Blank adds no rule yet."
        naming = [
            Input("name", "Name", "Also names its destination.", "text", "smol", required=True),
            Input("model_alias", "Alias", alias, suggestions=names(ModelAlias)),
        ]
        stored = ", ".join(target.env_names) if target else ""
        clear_env = Input(
            "clear_env", "Remove the variables", stored, "checkbox", replaces="encrypted_env"
        )
        return [
            Input("model", "Model", source, "text", "HuggingFaceTB/SmolLM2-360M-Instruct", True),
            *([] if target else naming),
            Input("runtime", "Runtime", "A worker must allow it.", "select", choices=runtimes),
            Input("worker", "Worker", kind="select", choices=workers),
            REPLICAS,
            _IDLE_SECONDS,
            *_OPTIONS,
            *([clear_env] if stored else []),
        ]

    def payload(self, target: Deployment | None, form: Form) -> dict[str, object]:
        """REST replaces all of `options`, so the edited ones are merged into those stored."""
        body = super().payload(target, form)
        edited = {name: body.pop(name) for name in _OPTION_NAMES if name in body}
        if body.pop("clear_env", None):
            edited.setdefault("env", {})
        if edited:
            options = (target.options if target else {}) | edited
            body["options"] = {name: value for name, value in options.items() if value is not None}
        return body

    def warnings(self, target: Deployment | None, change: dict[str, Any]) -> list[str]:
        found = likely_typo(ModelAlias, change.get("model_alias"))
        live, runtime = Presence.now().workers, change.get("runtime")
        offered = {name.partition("@")[0] for worker in live for name in worker.runtimes}
        if runtime in RUNTIMES and live and runtime not in offered:
            found.append(f"No live worker can run {RUNTIMES[runtime].title}, so it will wait.")
        return found

    def context(self, target: Deployment | None) -> dict[str, Any]:
        groups = {title: [each.name for each in group] for title, group in _GROUPS.items()}
        groups["Program"].append("clear_env")
        return {
            "option_groups": groups,
            "option_names": [*_OPTION_NAMES, "clear_env"],
            "runtime_options": {name: options_of(name) for name in (AUTO, *RUNTIMES)},
        }

    def created(self, target: Deployment) -> HttpResponse:
        return redirect("deployments-detail", target.pk)


class DeploymentCheck(DeploymentEditor):
    """Answers the form's own fields with what saving them would give. It stores nothing."""

    http_method_names = ["post"]  # noqa: RUF012

    def post(self, request: HttpRequest, **route: Any) -> HttpResponse:
        target = self.find()
        body = self.payload(target, self._form(target, request.POST))
        body = {name: body[name] for name in body if name not in ("name", "model_alias")}
        draft = DraftSerializer(target, body, partial=bool(target))
        context: dict[str, Any] = {}
        if draft.is_valid():
            deployment = draft.unsaved()
            try:
                found = check_now(deployment)
                shown = shown_options(found.options, deployment.given_options)
                context = {"check": found, "options": shown}
                window = {"max_model_len": found.max_model_len} if found.max_model_len else {}
                context["chosen"] = window | {name: text for name, text, auto in shown if auto}
            except BusError:
                context = {"problems": [NO_REDIS]}
        elif request.POST.get("model", "").strip():
            labels = {each.name: each.label for each in self.inputs(target)}
            errors = _flat(draft.errors).items()
            context = {"problems": [f"{labels.get(n, n)}: {found[0]}" for n, found in errors]}
        return render(request, "deployments/_check.html", context)
