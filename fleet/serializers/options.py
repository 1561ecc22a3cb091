"""A deployment's `options`: the only settings that reach an engine's command line."""

import math
import re
from collections.abc import Mapping
from typing import Any, get_args

from rest_framework import serializers

from bus.catalog import DType, Eviction, KVDType, Quantization, Task
from bus.runtimes import PARSER_NAME, PLAIN_NAME
from fleet.serializers.fields import MAX_COUNT, Choice, Limit, Strict
from fleet.serializers.option_fields import (
    Adapters,
    Arguments,
    ChatTemplate,
    ModelSource,
    Variables,
)

MAX_DRAFT_TOKENS = 64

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


def _word(pattern: re.Pattern[str], problem: str) -> serializers.RegexField:
    whole = re.compile(rf"^{pattern.pattern}\Z", pattern.flags)
    wording = {"invalid": problem}
    return serializers.RegexField(whole, required=False, allow_null=True, error_messages=wording)


def _parser() -> serializers.RegexField:
    return _word(PARSER_NAME, "Give the parser's name, such as hermes, or none.")


class OptionsSerializer(Strict):
    """An option that is left out, or null, has its default."""

    task = Choice(get_args(Task), allow_null=True)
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
    speculation = serializers.BooleanField(required=False, allow_null=True)
    draft_model = ModelSource()
    draft_tokens = serializers.IntegerField(
        min_value=1, max_value=MAX_DRAFT_TOKENS, required=False, allow_null=True
    )
    prefill_replicas = _count()
    max_model_len = Limit()
    max_running = Limit()
    memory_fraction = Fraction(0.01, 1)
    tool_parser = _parser()
    reasoning_parser = _parser()
    gpus = Limit()
    pipeline_parallel = Limit()
    expert_parallel = serializers.BooleanField(required=False, allow_null=True)
    eager = serializers.BooleanField(required=False)
    lora_adapters = Adapters()
    chat_template = ChatTemplate()
    build = _word(PLAIN_NAME, "Give the name after the @ in a worker's --runtime.")
    extra_args = Arguments()
    env = Variables(write_only=True, help_text="Left out, it is kept. Null removes it.")

    def to_representation(self, instance: dict[str, Any]) -> dict[str, Any]:
        return instance


def too_few_tokens(sizes: Mapping[str, Any]) -> list[str]:
    """A warning for each cache or window that would hold hardly any prompt."""
    return [
        f"{title} of {sizes[name]} tokens is too small for most prompts. "
        f"For {sizes[name]},000, write {sizes[name]}k."
        for name, title in _TOKEN_SIZES.items()
        if 0 < (sizes.get(name) or 0) < _FEW_TOKENS
    ]
