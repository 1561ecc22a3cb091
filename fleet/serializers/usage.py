"""Usage queries, their figures, and the usage settings."""

import math
import time
from typing import Any

from rest_framework import serializers

from fleet.access.visibility import EVERYTHING, Visible
from fleet.serializers.fields import Limit, Name, Strict
from fleet.usage.end_users import as_stored
from fleet.usage.reports import Report
from fleet.usage.request_log import replica_at
from fleet.usage.windows import DIMENSIONS, FLEET, WINDOWS, Scope


class EndUser(Name):
    """A name, or its hash. Where only hashes are stored, a name is looked for as its hash."""

    def __init__(self) -> None:
        super().__init__(max_length=300, required=False, help_text="A name, or its hash.")

    def to_internal_value(self, data: Any) -> str:
        return as_stored(super().to_internal_value(data))


class WindowQuery(Strict):
    window = serializers.ChoiceField(list(WINDOWS), default="1h")

    def report(self, visible: Visible = EVERYTHING) -> Report:
        return Report(WINDOWS[self.validated_data["window"]], time.time(), visible)


class ScopeQuery(WindowQuery):
    model_alias = Name(max_length=300, required=False)
    endpoint = Name(max_length=300, required=False, help_text="A URL, or a replica's name.")
    tenant = Name(max_length=300, required=False)
    dev_key = serializers.IntegerField(min_value=0, max_value=2**40, required=False)
    end_user = EndUser()

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        given = [name for name in DIMENSIONS if name in attrs]
        if len(given) > 1:
            raise serializers.ValidationError({given[1]: [f"Give this or {given[0]}, not both."]})
        return attrs

    def scope(self) -> Scope:
        given = self.validated_data
        if "endpoint" in given:
            return Scope("endpoint", replica_at(given["endpoint"]) or given["endpoint"])
        return next((Scope(name, str(given[name])) for name in DIMENSIONS if name in given), FLEET)


class BreakdownQuery(WindowQuery):
    by = serializers.ChoiceField(
        list(DIMENSIONS), required=False, help_text="By default model_alias; for a member, dev_key."
    )

    def dimension(self, visible: Visible) -> str:
        by: str = self.validated_data.get("by", "dev_key" if visible.member else "model_alias")
        return by


class BreakdownPageQuery(BreakdownQuery):
    limit = serializers.IntegerField(min_value=1, required=False)
    offset = serializers.IntegerField(min_value=0, required=False)


class FirstTokenSerializer(serializers.Serializer[Any]):
    hit_p50 = serializers.FloatField(allow_null=True)
    hit_p99 = serializers.FloatField(allow_null=True)
    miss_p50 = serializers.FloatField(allow_null=True)
    miss_p99 = serializers.FloatField(allow_null=True)
    whole_replies = serializers.BooleanField(help_text="Nothing was streamed: upper bounds.")


class EstimatesSerializer(serializers.Serializer[Any]):
    prefill_seconds_saved = serializers.FloatField(allow_null=True)
    cost_saved = serializers.FloatField(allow_null=True)
    kv_tokens_saved = serializers.IntegerField(allow_null=True)
    kv_bytes_saved = serializers.IntegerField(allow_null=True)


class FiguresSerializer(serializers.Serializer[Any]):
    requests = serializers.IntegerField()
    failed = serializers.IntegerField()
    hits = serializers.IntegerField(help_text="Reused at least half of their prompt.")
    misses = serializers.IntegerField()
    unreported = serializers.IntegerField(help_text="The engine did not say what it reused.")
    prompt_tokens = serializers.IntegerField()
    reported_tokens = serializers.IntegerField(help_text="The prompts of hits and misses.")
    cached_tokens = serializers.IntegerField(allow_null=True)
    completion_tokens = serializers.IntegerField()
    hit_rate = serializers.FloatField(allow_null=True, help_text="Cached ÷ reported tokens.")
    cost = serializers.FloatField(help_text="The sum of the requests' `cost`.")
    saved = serializers.FloatField(help_text="The sum of the requests' `saved`.")
    ttft_ms = FirstTokenSerializer()
    estimates = EstimatesSerializer()


class UsagePointSerializer(serializers.Serializer[Any]):
    at = serializers.DateTimeField(help_text="The start of the step.")
    figures = FiguresSerializer()


class UsageSerializer(serializers.Serializer[Any]):
    totals = FiguresSerializer()
    series = UsagePointSerializer(many=True)


class UsageMemberSerializer(serializers.Serializer[Any]):
    member = serializers.CharField(help_text="A name, a URL, or a dev key's id.")
    name = serializers.CharField()
    figures = FiguresSerializer()


class UsageSettingsSerializer(Strict):
    price_per_million_tokens = serializers.FloatField(
        min_value=0, max_value=10**9, allow_null=True, required=False
    )
    currency = Name(max_length=8, required=False)
    kv_bytes_per_token = Limit()
    retention_days = serializers.IntegerField(min_value=1, max_value=400, required=False)
    hash_end_users = serializers.BooleanField(
        required=False, help_text="Stores a keyed hash in place of each name, also of past ones."
    )

    def update(self, instance: Any, validated_data: dict[str, Any]) -> Any:
        return super().update(instance, validated_data | {"is_all_hashed": False})

    def validate_price_per_million_tokens(self, price: float | None) -> float | None:
        if price is not None and math.isnan(price):
            raise serializers.ValidationError("A valid number is required.")
        return price
