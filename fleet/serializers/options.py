"""A deployment's `options`: the only settings that reach an engine's command line."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from msgspec.structs import asdict
from rest_framework import serializers

from bus.catalog import DType, EngineOptions, Eviction, KVDType, ProgramOptions, Quantization, Task
from bus.runtimes import ACE, PARSER_NAME, RUNTIMES
from fleet.serializers.fields import MAX_COUNT, Choice, Limit, Strict

DEFAULTS = asdict(ProgramOptions()) | asdict(EngineOptions()) | {"prefill_replicas": 0}

_LARGEST_SHARE = 0.9  # of the KV cache; running requests need the rest
_FEW_TOKENS = 256
_TOKEN_SIZES = {
    "kv_tokens": "A KV cache",
    "host_kv_tokens": "A host tier",
    "disk_kv_tokens": "A disk tier",
    "max_model_len": "A window",
    "kv_capacity_tokens": "A KV capacity",
}


class Fraction(serializers.FloatField):
    def __init__(self, least: float, most: float) -> None:
        self._problem = f"Give a number from {least:g} to {most:g}."
        wording = dict.fromkeys(("invalid", "min_value", "max_value"), self._problem)
        super().__init__(
            min_value=least, max_value=most, required=False, allow_null=True, error_messages=wording
        )

    def to_internal_value(self, data: Any) -> float:
        fraction = super().to_internal_value(data)
        if math.isnan(fraction):  # NaN passes the range validators
            raise serializers.ValidationError(self._problem)
        return fraction


def _count() -> serializers.IntegerField:
    return serializers.IntegerField(
        min_value=0, max_value=MAX_COUNT, required=False, allow_null=True
    )


def _parser() -> serializers.RegexField:
    wording = {"invalid": "Give the parser's name, such as hermes."}
    pattern = rf"^{PARSER_NAME.pattern}\Z"
    return serializers.RegexField(pattern, required=False, allow_null=True, error_messages=wording)


class OptionsSerializer(Strict):
    """An option that is left out, or null, has its default."""

    task = Choice(get_args(Task))
    kv_tokens = Limit()
    kv_fraction = Fraction(0.01, 1)
    host_kv_tokens = _count()
    disk_kv_tokens = _count()
    pinned_share = Fraction(0, _LARGEST_SHARE)
    protected_share = Fraction(0, _LARGEST_SHARE)
    eviction = Choice(get_args(Eviction))
    dtype = Choice(get_args(DType))
    quantization = Choice(get_args(Quantization))
    kv_dtype = Choice(get_args(KVDType))
    speculation = serializers.BooleanField(required=False)
    prefill_replicas = _count()
    max_model_len = Limit()
    max_running = Limit()
    memory_fraction = Fraction(0.01, 1)
    tool_parser = _parser()
    reasoning_parser = _parser()
    gpus = Limit()
    eager = serializers.BooleanField(required=False)

    def to_representation(self, instance: dict[str, Any]) -> dict[str, Any]:
        return instance


def options_of(runtime: str) -> tuple[str, ...]:
    """The options that a runtime takes. `prefill_replicas` only affects routing."""
    return (*RUNTIMES[runtime].options, *(["prefill_replicas"] if runtime == ACE else []))


def chosen(options: dict[str, Any]) -> dict[str, Any]:
    """The options that differ from their defaults."""
    return {name: value for name, value in options.items() if value not in (None, DEFAULTS[name])}


def too_few_tokens(sizes: Mapping[str, Any]) -> list[str]:
    """A warning for each cache or window that would hold hardly any prompt."""
    return [
        f"{title} of {sizes[name]} tokens is too small for most prompts. "
        f"For {sizes[name]},000, write {sizes[name]}k."
        for name, title in _TOKEN_SIZES.items()
        if 0 < (sizes.get(name) or 0) < _FEW_TOKENS
    ]


def foreign_options(runtime: str, options: dict[str, Any]) -> dict[str, list[str]]:
    """An error for each option that is set, and that this runtime would ignore."""
    known = options_of(runtime)
    problem = f"{RUNTIMES[runtime].title} has no such option. It takes: {', '.join(known)}."
    return {name: [problem] for name in chosen(options) if name not in known}
