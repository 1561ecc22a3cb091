"""Serializer fields that several objects share, with their limits."""

import copy
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

from django.db.models import Model
from rest_framework import serializers
from rest_framework.validators import UniqueValidator

from bus.money import DECIMALS
from fleet.models import DevKey
from fleet.numbers import NumberError, parse_float, parse_int
from gateway.upstream.url import normalize

S = TypeVar("S", bound=serializers.BaseSerializer[Any])

MAX_COUNT = 10**12
MAX_BUDGET = 10**9
MAX_PRICE = 10**6
MAX_SECONDS = 86_400
MAX_PAGE_SIZE = 1000
INVALID_CURSOR = "This cursor is damaged. Follow `next` from the first page."

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CURRENCY = re.compile(r"^([A-Z]{0,2}[$€£¥₹₩]|[A-Z]{3}) ?(?=[\d.,])| ?([$€£¥₹₩]|[A-Z]{3})$")


def validated(serializer: S) -> S:
    """Returns the serializer if its data is valid, and otherwise raises ValidationError."""
    serializer.is_valid(raise_exception=True)
    return serializer


class Strict(serializers.Serializer[Any]):
    """Refuses a field that it does not know, since a typo would else be dropped in silence.

    A number may be given as text, as people type it.
    """

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping) and (unknown := [k for k in data if k not in self.fields]):
            known = ", ".join(name for name, field in self.fields.items() if not field.read_only)
            raise serializers.ValidationError(
                {name: [f"Unknown field. The fields are: {known}."] for name in unknown[:20]}
            )
        if not isinstance(data, dict):
            return super().to_internal_value(data)
        parsed, errors = self._parse_numbers(data)
        try:
            attrs = super().to_internal_value(parsed)
        except serializers.ValidationError as error:
            errors = cast(dict[str, Any], error.detail) | errors
        if errors:
            raise serializers.ValidationError(errors)
        return attrs

    def _parse_numbers(self, data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        parsed, errors = copy.copy(data), {}
        for name, value in data.items():
            if isinstance(value, str) and value and not self.fields[name].read_only:
                try:
                    parsed[name] = _as_number(self.fields[name], value)
                except NumberError as error:
                    errors[name] = [str(error)]
        return parsed, errors

    def find_warnings(self, saved: Any) -> list[str]:
        """What was given and is valid, but is unlikely to work. Call it after `save`."""
        return []

    def update(self, instance: Any, validated_data: dict[str, Any]) -> Any:
        for name, value in validated_data.items():
            setattr(instance, name, value)
        instance.save()
        return instance


def _as_number(field: serializers.Field[Any, Any, Any, Any], text: str) -> object:
    """The number in the text of a numeric field. Any other field's text is returned as it is."""
    if isinstance(field, serializers.IntegerField):
        return parse_int(text)
    if not isinstance(field, serializers.FloatField):
        return text
    if isinstance(field, Money):
        text = _CURRENCY.sub("", text.strip())
    is_yaml_float = field.context.get("from_file") and re.fullmatch(r"\d+\.\d+", text)
    return text if is_yaml_float else parse_float(text)


class Name(serializers.CharField):
    """One line of any text. A related object is shown as its name."""

    def __init__(self, *, max_length: int = 200, **options: Any) -> None:
        super().__init__(max_length=max_length, **options)

    def to_internal_value(self, data: Any) -> str:
        name = super().to_internal_value(data).strip("\ufeff").strip()
        if not name:
            self.fail("blank")
        if _CONTROL_CHARACTER.search(name) or name.encode(errors="replace").decode() != name:
            raise serializers.ValidationError("Use one line of text, with no control characters.")
        return name


def unique_name(model: type[Model]) -> Name:
    taken = f"Another {model._meta.verbose_name} has this name."
    return Name(validators=[UniqueValidator(model._default_manager.all(), taken)])


class Choice(serializers.ChoiceField):
    """One of a few lower-case words, in any case: people write vLLM."""

    def __init__(self, words: Collection[str], **options: Any) -> None:
        problem = f"Choose one of: {', '.join(words)}."
        wording = {"invalid_choice": problem}
        super().__init__(list(words), required=False, error_messages=wording, **options)

    def to_internal_value(self, data: Any) -> str:
        return super().to_internal_value(data.strip().lower() if isinstance(data, str) else data)


class EndpointURL(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        typed = Name(max_length=500).run_validation(data)
        try:
            return normalize(typed)
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from None


class Distinct(serializers.ListField):
    """A list without duplicates. Null is the empty list."""

    def run_validation(self, data: Any = serializers.empty) -> Any:
        return super().run_validation([] if data is None else data)

    def to_internal_value(self, data: Any) -> list[Any]:
        if isinstance(data, list) and self.max_length and len(data) > self.max_length:
            self.fail("max_length", max_length=self.max_length)
        return list(dict.fromkeys(super().to_internal_value(data)))


class Limit(serializers.IntegerField):
    """A positive count, or null for none."""

    def __init__(self) -> None:
        super().__init__(min_value=1, max_value=MAX_COUNT, allow_null=True, required=False)


class Seconds(serializers.FloatField):
    """A wait of up to a day. A whole number is shown without a fraction."""

    def __init__(self, *, allow_null: bool = False) -> None:
        problem = f"Give a number of seconds from 0 to {MAX_SECONDS}, such as 30 or 0.5."
        super().__init__(
            min_value=0,
            max_value=MAX_SECONDS,
            allow_null=allow_null,
            required=False,
            error_messages=dict.fromkeys(("invalid", "min_value", "max_value", "null"), problem),
        )

    def to_internal_value(self, data: Any) -> float:
        seconds = super().to_internal_value(data)
        if isinstance(data, bool) or math.isnan(seconds):  # NaN passes the range validators
            self.fail("invalid")
        return seconds

    def to_representation(self, value: float) -> Any:
        return int(value) if value == int(value) else value


class Money(serializers.FloatField):
    """An amount in the fleet's currency, or null for none. It may be typed as $50 or 50 EUR."""

    def __init__(self, most: int = MAX_BUDGET) -> None:
        problem = f"Give an amount from 0 to {most:,}, such as 50 or 0.25."
        super().__init__(
            min_value=0,
            max_value=most,
            allow_null=True,
            required=False,
            error_messages=dict.fromkeys(("invalid", "min_value", "max_value"), problem),
        )

    def to_internal_value(self, data: Any) -> float:
        amount = super().to_internal_value(data)
        if isinstance(data, bool) or math.isnan(amount):
            self.fail("invalid")
        if amount and not round(amount, DECIMALS):
            raise serializers.ValidationError(f"An amount has at most {DECIMALS} decimals.")
        return round(amount, DECIMALS)

    def to_representation(self, value: float) -> Any:
        return int(value) if value == int(value) else value


class DevKeyId(serializers.PrimaryKeyRelatedField[DevKey]):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            queryset=DevKey.unrevoked(),
            pk_field=serializers.IntegerField(),
            error_messages={"does_not_exist": "No dev key has id {pk_value}, or it was revoked."},
            **options,
        )
