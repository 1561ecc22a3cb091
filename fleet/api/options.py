"""A deployment's `options`: the only settings that reach an engine's command line."""

from typing import Any, get_args

from rest_framework import serializers

from bus.catalog import DType, Quantization
from bus.runtimes import PARSER_NAME, RUNTIMES
from fleet.api.fields import Limit, Strict

_UNSET = (None, False, "auto", "none")


def _parser() -> serializers.RegexField:
    wording = {"invalid": "Give the parser's name, such as hermes."}
    pattern = rf"^{PARSER_NAME.pattern}\Z"
    return serializers.RegexField(pattern, required=False, allow_null=True, error_messages=wording)


class OptionsSerializer(Strict):
    kv_tokens = Limit()
    dtype = serializers.ChoiceField(get_args(DType), required=False)
    quantization = serializers.ChoiceField(get_args(Quantization), required=False)
    max_model_len = Limit()
    max_running = Limit()
    memory_fraction = serializers.FloatField(required=False, allow_null=True)
    tool_parser = _parser()
    reasoning_parser = _parser()
    eager = serializers.BooleanField(required=False)

    def validate_memory_fraction(self, fraction: float | None) -> float | None:
        if fraction is not None and not 0.01 <= fraction <= 1:  # NaN fails this too
            raise serializers.ValidationError("Give a number from 0.01 to 1.")
        return fraction

    def to_representation(self, instance: dict[str, Any]) -> dict[str, Any]:
        return instance


def foreign_options(runtime: str, options: dict[str, Any]) -> dict[str, list[str]]:
    """An error for each option that is set, and that this runtime would ignore."""
    title, _, known = RUNTIMES[runtime]
    problem = f"{title} has no such option. It takes: {', '.join(known)}."
    return {
        name: [problem]
        for name, value in options.items()
        if name not in known and value not in _UNSET
    }
