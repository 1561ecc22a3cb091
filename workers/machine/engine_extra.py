"""Whether the `engine` extra is installed, found out without importing any of it."""

from importlib.util import find_spec

_MODULES = ("torch", "safetensors", "tokenizers", "jinja2", "huggingface_hub", "llguidance")


def missing_engine_modules() -> list[str]:
    return [name for name in _MODULES if find_spec(name) is None]
