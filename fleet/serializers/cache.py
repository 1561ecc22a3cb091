"""Cache trees, a node's requests, and a flush."""

from typing import Any, get_args

from drf_spectacular.utils import extend_schema_serializer
from rest_framework import serializers

from bus.cache import Flush, Retention, Tier
from bus.runtimes import ACE
from bus.topics import FLUSHES
from fleet.audit.changes import Change
from fleet.audit.log import record
from fleet.clients.bus import on_bus
from fleet.live.tree_mirrors import tree_mirrors
from fleet.models import Destination, RequestRecord, Tenant
from fleet.serializers.fields import EndpointURL, Name, Strict

_REQUESTS_PER_NODE = 20


class NodeSerializer(serializers.Serializer[Any]):
    node_id = serializers.IntegerField()
    tokens = serializers.IntegerField()
    ref_count = serializers.IntegerField()
    last_accessed = serializers.FloatField()
    hits = serializers.IntegerField()
    tier = serializers.ChoiceField(get_args(Tier))
    retention = serializers.ChoiceField(get_args(Retention))
    tenant = serializers.CharField()

    def get_fields(self) -> dict[str, Any]:
        """`parent` is also an attribute of every serializer."""
        return super().get_fields() | {"parent": serializers.IntegerField(allow_null=True)}


class ThrashSerializer(serializers.Serializer[Any]):
    seconds = serializers.IntegerField()
    requests = serializers.IntegerField()
    lost_tokens = serializers.IntegerField()
    prompt_tokens = serializers.IntegerField()


class LoadSerializer(serializers.Serializer[Any]):
    running = serializers.IntegerField(help_text="Conversations, as are `idle` and `waiting`.")
    idle = serializers.IntegerField(help_text="Between two turns, with their room held.")
    waiting = serializers.IntegerField()
    running_tokens = serializers.IntegerField()
    idle_tokens = serializers.IntegerField()
    waiting_tokens = serializers.IntegerField()
    capacity_tokens = serializers.IntegerField(allow_null=True)
    max_in_flight = serializers.IntegerField(allow_null=True, help_text="Configured or learned.")


class QueueSerializer(serializers.Serializer[Any]):
    destination = serializers.CharField()
    waiting = serializers.DictField(child=serializers.IntegerField(), help_text="By priority.")
    longest_wait_seconds = serializers.FloatField()


class TenantTokensSerializer(serializers.Serializer[Any]):
    prompt_tokens = serializers.IntegerField()
    cached_tokens = serializers.IntegerField()


class TreeSerializer(serializers.Serializer[Any]):
    url = serializers.CharField()
    exact = serializers.BooleanField()
    destination = serializers.CharField()
    replica = serializers.CharField(help_text="Empty for an outside engine.")
    capacity_tokens = serializers.IntegerField()
    used_tokens = serializers.IntegerField()
    host_tokens = serializers.IntegerField()
    disk_tokens = serializers.IntegerField()
    session_tokens = serializers.IntegerField()
    protected_tokens = serializers.IntegerField()
    pinned_tokens = serializers.IntegerField()
    prompt_tokens = serializers.IntegerField()
    cached_tokens = serializers.IntegerField()
    counted_since = serializers.FloatField(allow_null=True)
    tenants = serializers.DictField(child=TenantTokensSerializer())
    thrash = ThrashSerializer(allow_null=True)
    load = LoadSerializer(allow_null=True)
    queue = QueueSerializer(allow_null=True)
    nodes = NodeSerializer(many=True)


@extend_schema_serializer(component_name="Forest")
class TreesSerializer(serializers.Serializer[Any]):
    """Only describes the reply, which is encoded far faster without it."""

    endpoints = TreeSerializer(many=True)


class NodeQuery(serializers.Serializer[Any]):
    endpoint = EndpointURL()
    node_id = serializers.IntegerField()

    def records(self) -> list[RequestRecord]:
        url, node_id = self.validated_data["endpoint"], self.validated_data["node_id"]
        ids = tree_mirrors.requests_through(url, node_id, _REQUESTS_PER_NODE)
        found = RequestRecord.objects.in_bulk(ids, field_name="request_id")
        return [found[each] for each in ids if each in found]


class FlushSerializer(Strict):
    destination = Name(required=False, allow_null=True)
    tenant = Name(required=False, allow_null=True)
    dry_run = serializers.BooleanField(default=False, write_only=True, help_text="Only validate.")

    def validate_destination(self, name: str | None) -> str | None:
        if name and not Destination.objects.filter(name=name).exists():
            raise serializers.ValidationError(f"No destination is named “{name}”.")
        if name and not Destination.objects.filter(name=name, deployment__runtime=ACE).exists():
            raise serializers.ValidationError("Only the fleet's own ACE engines can be flushed.")
        return name

    def validate_tenant(self, name: str | None) -> str | None:
        if name and not Tenant.objects.filter(name=name).exists():
            raise serializers.ValidationError(f"No tenant is named “{name}”.")
        return name

    def flush(self) -> Flush:
        """Publishes the flush, or raises BusError."""
        scope = dict(self.validated_data)
        dry_run, flush = scope.pop("dry_run"), Flush(**scope)
        if dry_run:
            return flush
        on_bus(lambda link: link.publish(FLUSHES, [flush]))
        of_tenant = f" (tenant {flush.tenant})" if flush.tenant else ""
        record(Change("flushed", "cache", (flush.destination or "all") + of_tenant))
        return flush
