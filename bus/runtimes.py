"""The programs that a worker can run as an engine, and the options that each one takes."""

import re
from typing import NamedTuple

from bus.catalog import EngineOptions
from bus.model_facts import ModelFacts

ACE = "ace"
AUTO = "auto"  # not a program: control chooses one
NO_PARSER = "none"

# No pattern allows a leading dash, so a value cannot be taken for a flag.
MODEL_SOURCE = re.compile(r"~?/.+|\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?", re.ASCII)
PARSER_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
PLAIN_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)  # of an adapter or a build

# vLLM's cache on a CPU, where it would otherwise ask for nine tenths of the machine's memory.
VLLM_CPU_CACHE_GIB = 2


class Runtime(NamedTuple):
    title: str
    executable: str  # its usual name on PATH
    options: tuple[str, ...]  # fields of ProgramOptions, or for ACE of EngineOptions


_EVERY = (
    *("task", "kv_tokens", "kv_dtype", "host_kv_tokens", "max_running", "gpus", "chat_template"),
    *("speculation", "draft_model", "draft_tokens", "build", "extra_args"),
)
_TORCH = (
    *("dtype", "quantization", "max_model_len", "memory_fraction", "tool_parser"),
    *("reasoning_parser", "pipeline_parallel", "expert_parallel", "lora_adapters"),
)

# A runtime's name is also the name of its dialect.
RUNTIMES = {
    ACE: Runtime("ACE", "", EngineOptions.__struct_fields__),
    "vllm": Runtime("vLLM", "vllm", (*_EVERY, *_TORCH, "eager")),
    "sglang": Runtime("SGLang", "sglang", (*_EVERY, *_TORCH)),
    "llamacpp": Runtime("llama.cpp", "llama-server", _EVERY),
}


def is_path(model: str) -> bool:
    """Whether a model is named by its path on a worker, and not by a hub id."""
    return model.startswith(("/", "~", "."))


def build_name(runtime: str, build: str | None) -> str:
    """The name of an executable in a worker's `--runtime`, and in its heartbeat."""
    return f"{runtime}@{build}" if build else runtime


def build_title(name: str) -> str:
    runtime, _, build = name.partition("@")
    title = RUNTIMES[runtime].title if runtime in RUNTIMES else runtime
    return f"{title} ({build})" if build else title


def model_options(runtime: str, facts: ModelFacts | None, task: str | None) -> dict[str, str]:
    """The options that follow from the model alone, for a deployment that does not give them.

    `task` is the deployment's own, if it has one. llama.cpp and ACE need no parsers named.
    """
    facts = facts or ModelFacts()
    found = {"task": task or facts.task}
    if found["task"] in (None, "generate"):
        if runtime == "vllm":
            found |= {"tool_parser": facts.tool_parser, "reasoning_parser": facts.reasoning_parser}
        elif runtime == "sglang":
            found |= {"tool_parser": AUTO, "reasoning_parser": AUTO}
    return {name: value for name, value in found.items() if value}
