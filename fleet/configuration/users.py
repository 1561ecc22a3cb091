"""The users of the configuration document: members, and whoever else owns a key."""

from collections.abc import Hashable
from typing import Any

from django.db.models import Exists, OuterRef
from rest_framework import serializers
from rest_framework.exceptions import ValidationError

from fleet.configuration.section import Entry, Section, clean_name
from fleet.models import DevKey, User
from fleet.models.people import ADMIN
from fleet.serializers.people import UserSerializer


class UserEntrySerializer(UserSerializer):
    password = None  # type: ignore[assignment]
    issuer = serializers.CharField(max_length=500, required=False, allow_blank=True)
    subject = serializers.CharField(max_length=255, required=False, allow_blank=True)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if bool(attrs["issuer"]) != bool(attrs["subject"]):
            raise ValidationError("Give both `issuer` and `subject`, or neither.")
        if attrs["issuer"] and attrs["username"] == ADMIN:
            raise ValidationError({"username": "This name is kept for the local admin."})
        return attrs

    def create(self, validated_data: dict[str, Any]) -> Any:
        user = User()
        user.set_unusable_password()
        return self.update(user, validated_data)

    def find_warnings(self, saved: User) -> list[str]:
        if saved.issuer:
            return []
        no_password = "They cannot sign in until you give them a password, under People."
        return super().find_warnings(saved) + ([] if saved.has_usable_password() else [no_password])


class Users(Section):
    title = "users"
    objects = User.objects.prefetch_related("tenants").annotate(
        owns_a_key=Exists(DevKey.objects.filter(owner=OuterRef("pk"), revoked_at=None))
    )
    serializer = UserEntrySerializer
    always_written = ("role",)
    kept_if_omitted = ("role", "tenants")  # an omitted list must not revoke keys

    def identity(self, entry: Entry) -> Hashable:
        if entry["issuer"]:
            return clean_name(entry["issuer"]), clean_name(entry["subject"])
        return clean_name(entry.get("username"))

    def is_exported(self, target: Any) -> bool:
        return bool(target.is_member or target.owns_a_key)

    def is_prunable(self, target: User) -> bool:
        return False

    def save(self, target: User | None, entry: Entry) -> Any:
        if not (target and target.issuer):
            return super().save(target, entry)
        if clean_name(entry.get("username")) != target.username:  # keys name their owner by it
            raise ValidationError({"username": f"This account is named “{target}” here."})
        return target  # its last sign-in knew its groups better than the file does
