"""Which options each runtime takes, and their defaults."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from bus.catalog import EngineOptions, ProgramOptions
from bus.runtimes import ACE, AUTO, RUNTIMES, build_title

_OF_PROGRAMS = asdict(ProgramOptions())
_OF_ACE = asdict(EngineOptions()) | {"prefill_replicas": 0}


def defaults(runtime: str) -> dict[str, Any]:
    return _OF_PROGRAMS | _OF_ACE if runtime == ACE else _OF_ACE | _OF_PROGRAMS


def non_default(options: Mapping[str, Any], runtime: str) -> dict[str, Any]:
    usual = defaults(runtime)
    return {name: value for name, value in options.items() if value not in (None, usual[name])}


def options_of(runtime: str) -> tuple[str, ...]:
    """The options that a runtime takes. Control itself acts on the last ones."""
    if runtime == AUTO:
        return tuple(dict.fromkeys(name for each in RUNTIMES for name in options_of(each)))
    return (*RUNTIMES[runtime].options, *(["prefill_replicas"] if runtime == ACE else []), "env")


def option_problems(runtime: str, options: Mapping[str, Any]) -> dict[str, str]:
    """By name, why a runtime cannot take these options. Give only those that are not defaults."""
    known, title = options_of(runtime), build_title(runtime)
    foreign = f"{title} has no such option. It takes: {', '.join(known)}."
    problems = {name: foreign for name in options if name not in known}
    if runtime == ACE and options.get("task") == "generate":
        del problems["task"]
    elif runtime == ACE and "task" in options:
        problems["task"] = "The ACE engine only generates. Choose vllm, llamacpp or auto."
    if runtime in ("vllm", "sglang") and options.get("quantization", "fp8") != "fp8":
        problems["quantization"] = (
            f"{title} makes only fp8 as it loads. Deploy a quantized checkpoint, with no option."
        )
    stages = options.get("pipeline_parallel", 1)
    if options.get("gpus", stages if runtime == AUTO else 1) % stages:
        problem = f"{stages} stages need `gpus` to be a multiple of {stages}."
        problems.setdefault("pipeline_parallel", problem)
    return problems
