"""/audit_log: who changed what, newest first. Nothing can edit it."""

from collections.abc import Mapping

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import serializers
from rest_framework.viewsets import ReadOnlyModelViewSet

from fleet.api.paging import OldestFirst
from fleet.models import AuditEntry
from fleet.serializers.fields import Name


class AuditEntrySerializer(serializers.ModelSerializer[AuditEntry]):
    before = serializers.DictField(allow_null=True)
    after = serializers.DictField(allow_null=True)

    class Meta:
        model = AuditEntry
        fields = ("id", "at", "user", "token", "via", "action", "kind", "name", "before", "after")


class AuditFilter(serializers.Serializer[None]):
    user = Name(required=False, allow_blank=True, help_text="Who made the change.")
    kind = Name(required=False, allow_blank=True, help_text="Such as `dev_key`.")
    name = Name(required=False, allow_blank=True, help_text="Part of the object's name.")


def matching(asked: Mapping[str, str]) -> QuerySet[AuditEntry]:
    lookups = {"user": "user", "kind": "kind", "name": "name__icontains"}
    return AuditEntry.objects.filter(**{lookups[by]: text for by, text in asked.items() if text})


class LatestFirst(OldestFirst):
    ordering = "-id"  # the entries of one change share their time


@extend_schema_view(list=extend_schema(parameters=[AuditFilter]))
class AuditViewSet(ReadOnlyModelViewSet[AuditEntry]):
    """Every change, newest first, with the fields that differ. A secret is never shown."""

    queryset = AuditEntry.objects.all()
    serializer_class = AuditEntrySerializer
    pagination_class = LatestFirst
    lookup_value_regex = r"\d{1,18}"

    def get_queryset(self) -> QuerySet[AuditEntry]:
        asked = AuditFilter(data=self.request.query_params)
        asked.is_valid(raise_exception=True)
        return matching(asked.validated_data)
