"""/audit_log: who changed what, newest first. Nothing can edit it."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.viewsets import ReadOnlyModelViewSet

from fleet.api.paging import OldestFirst
from fleet.models import AuditEntry
from fleet.serializers.audit import AuditEntrySerializer, AuditFilter, matching
from fleet.serializers.fields import validated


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
        asked = validated(AuditFilter(data=self.request.query_params))
        return matching(asked.validated_data)
