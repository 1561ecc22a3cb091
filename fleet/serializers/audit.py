"""Audit entries, and the filters of the audit log."""

from collections.abc import Mapping

from django.db.models import QuerySet
from rest_framework import serializers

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
