"""Capacity plans, and the traces that they replay."""

from typing import Any, get_args

import msgspec
from django.core.files.uploadedfile import UploadedFile
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from fleet.access.body_limit import MAX_UPLOAD_BYTES
from fleet.audit.changes import Change
from fleet.audit.log import record
from fleet.live.traffic import SentRequest, traffic
from fleet.models import Destination, Plan
from fleet.numbers import NumberError, parse_ints
from fleet.planner import scenarios, sizes
from fleet.planner.recording import as_trace, fitting_block_tokens
from fleet.planner.sweep import Refusal, Summary, SweepJob, run_sweep
from fleet.planner.today import Today, busiest_destination, read_today, recent_traffic
from fleet.serializers.fields import MAX_COUNT, Name, Seconds, Strict
from gateway.simulator.replay import MAX_ENGINES
from radix_cache import POLICIES

MAX_WAITING = 5
PLANS_KEPT = 50
NO_TRAFFIC = "No request has passed since the control plane started. Send some first."
DEFAULT_TTFT_LIMIT_SECONDS = 30

_SUMMARY_FIELDS = ("requests", "prompt_tokens", "distinct_tokens", "ceiling")


class Counts(serializers.ListField):
    """A list of numbers, or text such as "500k, 1.5M, 4,000,000". Sorted, each once."""

    def __init__(self, *, most: int, max_length: int, **options: Any) -> None:
        child = serializers.IntegerField(min_value=1, max_value=most)
        super().__init__(child=child, max_length=max_length, required=False, **options)

    def to_internal_value(self, data: Any) -> list[int]:
        text = "; ".join(map(str, data)) if isinstance(data, list) else str(data)
        if len(text) > 1000:
            self.fail("max_length", max_length=self.max_length)
        try:
            return sorted({self._checked(count) for count in parse_ints(text)})
        except NumberError as error:
            raise serializers.ValidationError(str(error)) from None

    def _checked(self, count: int) -> int:
        try:
            return int(self.child.run_validation(count))
        except serializers.ValidationError as error:
            raise serializers.ValidationError(
                [f"{count:,}: {why}" for why in error.detail]
            ) from None


class BlockTokens(serializers.IntegerField):
    def __init__(self, **options: Any) -> None:
        super().__init__(min_value=1, max_value=2**20, **options)


class DestinationName(Name):
    """Takes a destination's name, and gives the destination."""

    def run_validation(self, data: Any = serializers.empty) -> Destination | None:
        name = super().run_validation(data)
        destination = Destination.objects.filter(name=name).first()
        if name and destination is None:
            raise serializers.ValidationError(f"No destination is named “{name}”.")
        return destination


class TraceQuery(Strict):
    block_tokens = BlockTokens(default=512)
    destination = DestinationName(required=False, help_text="By default, all of them.")

    def traffic(self) -> list[SentRequest]:
        destination = self.validated_data.get("destination")
        return recent_traffic(destination) if destination else traffic.recent()


class PlanPointSerializer(serializers.Serializer[Any]):
    engines = serializers.IntegerField()
    capacity_tokens = serializers.IntegerField(help_text="Of each engine.")
    hit_rate = serializers.FloatField()
    imbalance = serializers.FloatField(help_text="The busiest engine's requests ÷ the mean.")


class TodaySerializer(serializers.Serializer[Any]):
    engines = serializers.IntegerField()
    capacity_tokens = serializers.IntegerField(allow_null=True, help_text="Of each engine.")
    host_tokens = serializers.IntegerField(help_text="Each engine's host and disk tiers.")
    requests = serializers.IntegerField(help_text="Of the trace, those that these engines served.")
    measured_hit_rate = serializers.FloatField(allow_null=True, help_text="On those requests.")
    hit_rate = serializers.FloatField(allow_null=True, help_text="Simulated, on the same.")


class ScenarioSerializer(serializers.Serializer[Any]):
    change = serializers.ChoiceField(get_args(scenarios.Change))
    engines = serializers.IntegerField()
    capacity_tokens = serializers.IntegerField()
    host_tokens = serializers.IntegerField()
    hit_rate = serializers.FloatField()
    agents = serializers.IntegerField(allow_null=True, help_text="The most within the limit.")
    turns_per_hour = serializers.FloatField(allow_null=True, help_text="Of that many agents.")
    ttft_p99_ms = serializers.FloatField(allow_null=True)


class PlanSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name(required=False)
    trace = serializers.FileField(write_only=True, required=False, help_text="Or recent traffic.")
    destination = DestinationName(
        required=False, allow_blank=True, help_text="For recent traffic, by default the busiest."
    )
    block_tokens = BlockTokens(required=False)
    cache_sizes = Counts(most=MAX_COUNT, max_length=12, help_text="Tokens, of each engine.")
    engine_counts = Counts(most=MAX_ENGINES, max_length=5)
    policy = serializers.ChoiceField(list(POLICIES), required=False)
    routing = serializers.ChoiceField(["locality", "round_robin"], default="locality")
    ttft_limit_seconds = Seconds(allow_null=True)
    requests = serializers.IntegerField(read_only=True)
    prompt_tokens = serializers.IntegerField(read_only=True)
    distinct_tokens = serializers.IntegerField(read_only=True)
    ceiling = serializers.FloatField(read_only=True, help_text="The hit rate with no eviction.")
    least_cache_tokens = serializers.IntegerField(
        read_only=True, help_text="A smaller cache would refuse some request."
    )
    status = serializers.CharField(read_only=True, help_text="queued, running, done or failed")
    detail = serializers.CharField(read_only=True)
    progress = serializers.FloatField(read_only=True)
    points = PlanPointSerializer(many=True, read_only=True)
    today = serializers.SerializerMethodField()
    enough = serializers.SerializerMethodField()
    scenarios = ScenarioSerializer(many=True, read_only=True)
    created_at = serializers.DateTimeField(read_only=True)

    @extend_schema_field(TodaySerializer(allow_null=True))
    def get_today(self, plan: Plan) -> Any:
        return plan.today and TodaySerializer(plan.today | {"hit_rate": plan.today_hit_rate}).data

    @extend_schema_field(PlanPointSerializer(allow_null=True))
    def get_enough(self, plan: Plan) -> Any:
        return sizes.enough(plan)

    def validate_trace(self, file: "UploadedFile[bytes]") -> "UploadedFile[bytes]":
        if (file.size or 0) > MAX_UPLOAD_BYTES:
            raise serializers.ValidationError(
                f"The file is larger than {MAX_UPLOAD_BYTES >> 20} MB. Gzip it, or take a part."
            )
        return file

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        unfinished = Plan.objects.filter(status__in=[Plan.Status.QUEUED, Plan.Status.RUNNING])
        if unfinished.count() >= MAX_WAITING:
            raise _refused(f"{MAX_WAITING} plans are waiting. Let one end, or delete one.")
        source, today = _uploaded(attrs) if "trace" in attrs else _recorded(attrs)
        summary = _read(source["trace"], source["block_tokens"])
        least = sizes.least_cache_tokens(summary.longest_tokens, today)
        defaults = {
            "cache_sizes": sizes.default_sizes(least, summary, today),
            "engine_counts": sizes.default_engine_counts(today),
            "policy": today.policy if today else "adaptive",
        }
        plan = attrs | {name: attrs.get(name) or default for name, default in defaults.items()}
        knows_future = plan["policy"] == "belady"  # which a run under load cannot give it
        limit = attrs.get("ttft_limit_seconds", DEFAULT_TTFT_LIMIT_SECONDS)
        return {
            **plan,
            **source,
            **{name: getattr(summary, name) for name in _SUMMARY_FIELDS},
            "today": msgspec.to_builtins(today),
            "least_cache_tokens": least,
            "ttft_limit_seconds": None if knows_future else limit or None,
        }

    def create(self, validated_data: dict[str, Any]) -> Plan:
        plan = Plan.objects.create(**validated_data)
        Plan.objects.filter(id__in=Plan.objects.order_by("-id").values("id")[PLANS_KEPT:]).delete()
        record(Change("created", "plan", plan.name))
        return plan


def _uploaded(attrs: dict[str, Any]) -> tuple[dict[str, Any], Today | None]:
    file, destination = attrs["trace"], attrs.get("destination")
    name = "".join(filter(str.isprintable, file.name))[:200] or "Uploaded trace"
    source = {
        "name": attrs.get("name", name),
        "destination": destination.name if destination else "",
        "trace": file.read(),
        "block_tokens": attrs.get("block_tokens", 512),
    }
    return source, read_today(destination, []) if destination else None


def _recorded(attrs: dict[str, Any]) -> tuple[dict[str, Any], Today]:
    destination = attrs.get("destination") or busiest_destination()
    if destination is None:
        raise _refused(f"{NO_TRAFFIC} Or upload a trace.")
    recent = recent_traffic(destination)
    if not recent:
        problem = f"“{destination}” has no recent traffic. Send it some first, or upload a trace."
        raise serializers.ValidationError({"destination": [problem]})
    block_tokens = attrs.get("block_tokens") or fitting_block_tokens(recent)
    trace = as_trace(recent, block_tokens)
    source = {
        "name": attrs.get("name", "Recent traffic"),
        "destination": destination.name,
        "trace": trace,
        "block_tokens": block_tokens,
    }
    return source, read_today(destination, recent[-trace.count(b"\n") :])


def _read(trace: bytes, block_tokens: int) -> Summary:
    with run_sweep(SweepJob(block_tokens), trace) as messages:
        match next(messages, None):
            case Summary() as summary:
                return summary
            case Refusal(reason):
                raise _refused(reason[0].upper() + reason[1:])
    raise _refused("It could not be read, perhaps for lack of memory. Try a part of it.")


def _refused(reason: str) -> serializers.ValidationError:
    return serializers.ValidationError({"trace": [reason]})


def discard(plan: Plan) -> None:
    """Deletes the plan. If it is running, it stops within a second."""
    record(Change("deleted", "plan", plan.name))
    plan.delete()
