"""The programs that a worker can run as an engine, and the options that each one takes."""

import re
from typing import NamedTuple

from bus.catalog import EngineOptions

ACE = "ace"

# Neither pattern allows a leading dash, so a value cannot be taken for a flag.
MODEL_SOURCE = re.compile(r"~?/.+|\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?", re.ASCII)
PARSER_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")


class Runtime(NamedTuple):
    title: str
    executable: str  # its usual name on PATH
    options: tuple[str, ...]  # fields of ProgramOptions, or for ACE of EngineOptions


_EVERY = ("task", "kv_tokens", "max_running")
_TORCH = ("dtype", "gpus", "max_model_len", "memory_fraction", "tool_parser", "reasoning_parser")

# A runtime's name is also the name of its dialect.
RUNTIMES = {
    ACE: Runtime("ACE", "", EngineOptions.__struct_fields__),
    "vllm": Runtime("vLLM", "vllm", (*_EVERY, *_TORCH, "eager")),
    "sglang": Runtime("SGLang", "sglang", (*_EVERY, *_TORCH)),
    "llamacpp": Runtime("llama.cpp", "llama-server", _EVERY),
}
