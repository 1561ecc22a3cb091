"""The request log: its records, their diagnoses, its filters and its ranked miss causes."""

from typing import Any, get_args

from rest_framework import serializers
from rest_framework.exceptions import NotFound

from bus.misses import CandidateStatus, ChangeKind, Reason, SpanState
from fleet.access.visibility import Visible, visible_to
from fleet.misses.explanation import explanation_of
from fleet.models import RequestRecord
from fleet.serializers.fields import INVALID_CURSOR, MAX_PAGE_SIZE, EndpointURL, Name
from fleet.serializers.money import StoredMoney
from fleet.serializers.usage import EndUser
from fleet.usage.request_log import FILTERS, Cursor, LogPage, read_log, url_of
from gateway.upstream.url import without_secrets

NO_MISS = "none"


class PromptChangeSerializer(serializers.Serializer[Any]):
    kind = serializers.ChoiceField(get_args(ChangeKind))
    message = serializers.IntegerField(help_text="-1 is the tools.")
    start = serializers.IntegerField(help_text="In characters; for the tools, a place in the list.")
    end = serializers.IntegerField()
    repeated_tokens = serializers.IntegerField()


class SpanSerializer(serializers.Serializer[Any]):
    state = serializers.ChoiceField(get_args(SpanState))
    message = serializers.IntegerField()
    last_message = serializers.IntegerField()
    tokens = serializers.IntegerField()


class ConsideredSerializer(serializers.Serializer[Any]):
    url = serializers.CharField()
    replica = serializers.CharField(help_text="Empty for an outside engine.")
    standing = serializers.ChoiceField(get_args(CandidateStatus))
    held_tokens = serializers.IntegerField(allow_null=True)
    in_flight = serializers.IntegerField(allow_null=True)
    queued_tokens = serializers.IntegerField(allow_null=True)
    cost = serializers.IntegerField(allow_null=True)


class DiagnosisSerializer(serializers.Serializer[Any]):
    title = serializers.CharField()
    explanation = serializers.CharField()
    advice = serializers.CharField()
    change = PromptChangeSerializer(allow_null=True)
    spans = SpanSerializer(many=True)
    considered = ConsideredSerializer(many=True)
    why_chosen = serializers.CharField()

    def get_attribute(self, instance: Any) -> Any:
        return explanation_of(instance, visible_to(self.context["request"].user))


class RequestSerializer(serializers.ModelSerializer[RequestRecord]):
    id = serializers.ReadOnlyField(source="request_id")
    miss_reason = serializers.ChoiceField(get_args(Reason), allow_null=True)
    cost = StoredMoney(allow_null=True, help_text="At its alias's prices then; null without any.")
    saved = StoredMoney(help_text="How much more it would have cost with nothing cached.")
    tokens_estimated = serializers.BooleanField(
        read_only=True, help_text="The reply ended early, so its counts are the gateway's."
    )

    class Meta:
        model = RequestRecord
        exclude = ("diagnosis",)


class RequestDetailSerializer(RequestSerializer):
    diagnosis = DiagnosisSerializer(allow_null=True)

    class Meta:
        model = RequestRecord
        fields = "__all__"


class EndpointOrReplica(EndpointURL):
    def to_internal_value(self, data: Any) -> str:
        name: str = Name(max_length=500).run_validation(data)
        return name if url_of(name) else without_secrets(super().to_internal_value(data))


class LogQuery(serializers.Serializer[Any]):
    """The log's filters, for the page as for REST. One that is left empty does not count."""

    dev_key = serializers.IntegerField(required=False, min_value=0, max_value=2**62)
    tenant = serializers.CharField(required=False, max_length=300)
    model_alias = serializers.CharField(required=False, max_length=300)
    endpoint = EndpointOrReplica(required=False, help_text="A URL, or a replica's name.")
    status = serializers.IntegerField(required=False, min_value=100, max_value=599)
    miss_reason = serializers.ChoiceField((*get_args(Reason), NO_MISS), required=False)
    error_code = serializers.CharField(required=False, max_length=300)
    end_user = EndUser()
    client_request_id = serializers.CharField(required=False, max_length=300)
    before = serializers.DateTimeField(required=False)
    cursor = serializers.CharField(required=False)
    limit = serializers.IntegerField(required=False, min_value=1)

    def read(self, page_size: int, visible: Visible) -> LogPage:
        given = self.validated_data
        filters = {name: given[name] for name in FILTERS if name in given}
        if "endpoint" in filters and url_of(filters["endpoint"]):
            filters["replica"] = filters.pop("endpoint")
        if filters.get("miss_reason") == NO_MISS:
            filters["miss_reason"] = None
        cursor = Cursor(given["before"]) if "before" in given else None
        try:
            cursor = Cursor.parse(given["cursor"]) if "cursor" in given else cursor
        except (ValueError, OverflowError):
            raise NotFound(INVALID_CURSOR) from None
        limit = min(given.get("limit", page_size), MAX_PAGE_SIZE)
        return read_log(filters, cursor, limit, visible)


class CauseQuery(serializers.Serializer[Any]):
    dev_key = serializers.IntegerField(required=False, min_value=0, max_value=2**62)
    since = serializers.DateTimeField(required=False, help_text="By default, seven days ago.")


class MissClientSerializer(serializers.Serializer[Any]):
    user_agent = serializers.CharField()
    requests = serializers.IntegerField()
    lost_tokens = serializers.IntegerField()


class MissCauseSerializer(serializers.Serializer[Any]):
    cause = serializers.CharField()
    miss_reason = serializers.CharField()
    title = serializers.CharField()
    advice = serializers.CharField()
    requests = serializers.IntegerField()
    lost_tokens = serializers.IntegerField()
    clients = MissClientSerializer(many=True)
