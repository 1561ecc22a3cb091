"""The options that are not numbers or choices. Each also takes the text that a form gives."""

import re
import shlex
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.exceptions import ValidationError

from bus.runtimes import MODEL_SOURCE, PLAIN_NAME
from fleet.serializers.fields import Name

MAX_ADAPTERS = 64
MAX_ARGUMENTS = 200
MAX_VARIABLES = 100
MAX_VALUE_LENGTH = 8_000
MAX_TEMPLATE_LENGTH = 100_000

NOT_A_SOURCE = "Give a Hugging Face id such as Qwen/Qwen3-8B, or a full path on the worker."

_TEXTS_BY_NAME = {"type": "object", "additionalProperties": {"type": "string"}}
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")
# The worker sets these, and could not reach or place an engine that had others.
_OWN_FLAGS = ("--host", "--port", "--api-key", "--config", "--kv-events-config")
_OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "VLLM_API_KEY", "LLAMA_API_KEY")


def model_name(typed: str) -> str:
    """People paste a model's page for its id."""
    return typed.removeprefix("https://huggingface.co/").rstrip("/") or typed


class ModelSource(Name):
    def __init__(self) -> None:
        super().__init__(max_length=1000, required=False, allow_null=True)

    def to_internal_value(self, data: Any) -> str:
        source = model_name(super().to_internal_value(data))
        if not MODEL_SOURCE.fullmatch(source):
            raise ValidationError(NOT_A_SOURCE)
        return source


class ChatTemplate(serializers.CharField):
    def __init__(self) -> None:
        super().__init__(
            max_length=MAX_TEMPLATE_LENGTH, trim_whitespace=False, required=False, allow_null=True
        )

    def to_internal_value(self, data: Any) -> str:
        template = super().to_internal_value(data).removeprefix("\ufeff")
        if "{{" not in template:
            raise ValidationError("Give the Jinja text of the template itself, not a file's name.")
        return template


class _Structured(serializers.Field[Any, Any, Any, Any]):
    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, allow_null=True, **options)

    def to_representation(self, value: Any) -> Any:
        return value


@extend_schema_field(_TEXTS_BY_NAME)
class Adapters(_Structured):
    """By name, a hub id or a path. As text, one `name=source` on each line."""

    def to_internal_value(self, data: Any) -> dict[str, str]:
        if isinstance(data, str):
            lines = filter(str.strip, data.splitlines())
            data = _pairs([re.sub(r"^\s*([\w.-]+)\s*(=|:\s)", r"\1=", line) for line in lines])
        if not isinstance(data, dict) or len(data) > MAX_ADAPTERS:
            raise ValidationError(
                f"Give up to {MAX_ADAPTERS} adapters, each as name=hub id or path."
            )
        if not all(PLAIN_NAME.fullmatch(name) for name in data):
            raise ValidationError("Name each adapter with up to 64 letters, digits, - _ and dots.")
        return {name: ModelSource().run_validation(source or "") for name, source in data.items()}


@extend_schema_field({"type": "array", "items": {"type": "string"}})
class Arguments(_Structured):
    """A list of arguments. Text is split as a shell would split it, and nothing is expanded."""

    def to_internal_value(self, data: Any) -> list[str]:
        given = _words(data) if isinstance(data, str) else data
        if not isinstance(given, list) or len(given) > MAX_ARGUMENTS:
            raise ValidationError(f"Give a list of up to {MAX_ARGUMENTS} arguments.")
        arguments = [word for each in given for word in _flag_and_value(_one_line(each))]
        if arguments and not arguments[0].startswith("-"):
            raise ValidationError("Begin with a flag, such as --trust-remote-code.")
        for argument in arguments:
            if (flag := argument.partition("=")[0].replace("_", "-")) in _OWN_FLAGS:
                raise ValidationError(f"The worker sets {flag} itself. Leave it out.")
        return arguments


@extend_schema_field(_TEXTS_BY_NAME)
class Variables(_Structured):
    """Values by name. As text, `NAME=value` pairs. No error quotes what was given."""

    def to_internal_value(self, data: Any) -> dict[str, str]:
        if isinstance(data, str):
            data = _pairs([pair for line in data.splitlines() for pair in _assignments(line)])
        if not isinstance(data, dict) or len(data) > MAX_VARIABLES:
            raise ValidationError(f"Give up to {MAX_VARIABLES} variables, each as NAME=value.")
        for name in data:
            if not _VARIABLE.fullmatch(name):
                raise ValidationError("Name each variable with letters, digits and _.")
            if name in _OWN_VARIABLES or name.startswith("ACE_") or name == "REDIS_URL":
                raise ValidationError(f"The worker sets {name} itself. Leave it out.")
        return {name: _one_line("" if value is None else value) for name, value in data.items()}


def _words(text: str) -> list[str]:
    if len(text) > MAX_TEMPLATE_LENGTH:
        raise ValidationError(f"Give at most {MAX_TEMPLATE_LENGTH:,} characters.")
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", text))  # lines that were continued in a shell
    except ValueError:
        raise ValidationError("A quotation mark is not closed.") from None


def _assignments(line: str) -> list[str]:
    """A line of a `.env` file or of a shell. A value that is not quoted is taken as it stands."""
    line = line.strip().removeprefix("export ")
    if not line or line.startswith("#"):
        return []
    name, equals, value = (part.strip() for part in line.partition("="))
    is_shell = value.startswith(("'", '"')) or re.fullmatch(r"\S+( +\w+=\S+)+", value)
    return _words(f"{name}={value}") if is_shell else [name + equals + value]


def _flag_and_value(item: str) -> list[str]:
    """In a list, people write `--flag value` as one item."""
    if not re.fullmatch(r"--?[\w.-]+ +\S.*", item):
        return [item]
    flag, value = item.split(None, 1)
    return [flag, value] if value.startswith(("{", "[")) else _words(item)


def _pairs(texts: list[str]) -> dict[str, str] | None:
    """None if a text has no `=`, or repeats a name."""
    pairs = {
        name: value for name, has_value, value in (t.partition("=") for t in texts) if has_value
    }
    return pairs if len(pairs) == len(texts) else None


def _one_line(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not isinstance(value, str | int | float) or not text.isprintable():
        raise ValidationError("Give each value as one line of text.")
    if len(text) > MAX_VALUE_LENGTH:
        raise ValidationError(f"A value may have at most {MAX_VALUE_LENGTH:,} characters.")
    return text
