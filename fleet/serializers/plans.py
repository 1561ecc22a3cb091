"""Capacity plans, and the traces that they replay."""

from typing import Any

import msgspec
from django.core.files.uploadedfile import UploadedFile
from rest_framework import serializers

from fleet.access.body_limit import MAX_UPLOAD_BYTES
from fleet.audit.changes import Change
from fleet.audit.log import record
from fleet.live.traffic import traffic
from fleet.models import Plan
from fleet.numbers import NumberError, parse_ints
from fleet.planner.recording import as_trace, fitting_block_tokens
from fleet.planner.sweep import Refusal, Summary, SweepJob, run_sweep
from fleet.serializers.fields import MAX_COUNT, Name, Strict
from gateway.simulator.replay import MAX_ENGINES
from gateway.simulator.routers import ROUTERS
from radix_cache import POLICIES

MAX_WAITING = 5
PLANS_KEPT = 50
NO_TRAFFIC = "No request has passed since the control plane started. Send some first."

_SIZES_TRIED = 8
_ROUND_SIZES = [digit * 10**power for power in range(2, 12) for digit in (1, 2, 5)]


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


class TraceQuery(Strict):
    block_tokens = BlockTokens(default=512)


class PlanPointSerializer(serializers.Serializer[Any]):
    engines = serializers.IntegerField()
    capacity_tokens = serializers.IntegerField(help_text="Of each engine.")
    hit_rate = serializers.FloatField()
    imbalance = serializers.FloatField(help_text="The busiest engine's requests ÷ the mean.")


class PlanSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name(required=False)
    trace = serializers.FileField(write_only=True, required=False, help_text="Or recent traffic.")
    block_tokens = BlockTokens(required=False)
    cache_sizes = Counts(most=MAX_COUNT, max_length=12, help_text="Tokens, of each engine.")
    engine_counts = Counts(most=MAX_ENGINES, max_length=5)
    policy = serializers.ChoiceField(list(POLICIES), default="adaptive")
    routing = serializers.ChoiceField(list(ROUTERS), default="locality")
    requests = serializers.IntegerField(read_only=True)
    prompt_tokens = serializers.IntegerField(read_only=True)
    distinct_tokens = serializers.IntegerField(read_only=True)
    ceiling = serializers.FloatField(read_only=True, help_text="The hit rate with no eviction.")
    status = serializers.CharField(read_only=True, help_text="queued, running, done or failed")
    detail = serializers.CharField(read_only=True)
    progress = serializers.FloatField(read_only=True)
    points = PlanPointSerializer(many=True, read_only=True)
    created_at = serializers.DateTimeField(read_only=True)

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
        source = _uploaded(attrs) if "trace" in attrs else _recorded(attrs)
        summary = _read(source["trace"], source["block_tokens"])
        return {
            **attrs,
            **source,
            **msgspec.structs.asdict(summary),
            "cache_sizes": attrs.get("cache_sizes") or _sizes_up_to(summary.distinct_tokens),
            "engine_counts": attrs.get("engine_counts") or [1, 2, 4, 8],
        }

    def create(self, validated_data: dict[str, Any]) -> Plan:
        plan = Plan.objects.create(**validated_data)
        Plan.objects.filter(id__in=Plan.objects.order_by("-id").values("id")[PLANS_KEPT:]).delete()
        record(Change("created", "plan", plan.name))
        return plan


def _uploaded(attrs: dict[str, Any]) -> dict[str, Any]:
    file = attrs["trace"]
    name = "".join(filter(str.isprintable, file.name))[:200] or "Uploaded trace"
    return {
        "name": attrs.get("name", name),
        "trace": file.read(),
        "block_tokens": attrs.get("block_tokens", 512),
    }


def _recorded(attrs: dict[str, Any]) -> dict[str, Any]:
    recent = traffic.recent()
    if not recent:
        raise _refused(f"{NO_TRAFFIC} Or upload a trace.")
    block_tokens = attrs.get("block_tokens") or fitting_block_tokens(recent)
    return {
        "name": attrs.get("name", "Recent traffic"),
        "trace": as_trace(recent, block_tokens),
        "block_tokens": block_tokens,
    }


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


def _sizes_up_to(tokens: int) -> list[int]:
    """Round cache sizes, up to the first one that holds `tokens`."""
    smaller = sum(size < tokens for size in _ROUND_SIZES)
    return _ROUND_SIZES[: smaller + 1][-_SIZES_TRIED:]


def discard(plan: Plan) -> None:
    """Deletes the plan. If it is running, it stops within a second."""
    record(Change("deleted", "plan", plan.name))
    plan.delete()
