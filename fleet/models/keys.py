"""Dev keys: who may send requests."""

import secrets
from functools import cache
from typing import Any

from django.db import models as db
from django.utils import timezone

from bus.catalog import Priority, lower_priority
from bus.secret import credential_digest
from fleet.models.tenants import Limited, Tenant

EVERY_KEY = db.Q()
NO_KEYS = db.Q(pk__in=[])


def new_ref() -> str:
    return f"key-{secrets.token_hex(5)}"


@cache
def effective_priority(priority: str, owner_role: str | None, max_priority: str) -> Priority:
    """A key whose owner is not an admin runs at no more than its tenant's highest priority."""
    return lower_priority(priority, priority if owner_role in (None, "admin") else max_priority)


class DevKey(Limited):
    name = db.CharField(max_length=200)
    ref = db.CharField(max_length=200, default=new_ref)  # tells keys of one name apart in an export
    tenant = db.ForeignKey(Tenant, db.PROTECT, related_name="keys")
    owner = db.ForeignKey("fleet.User", db.SET_NULL, related_name="keys", null=True, blank=True)
    digest = db.CharField(max_length=64, unique=True)
    hint = db.CharField(max_length=16)  # enough of the secret to recognise it by
    prefix_kv_cache = db.BooleanField(default=True)
    radix_cache_attention = db.BooleanField(default=True)
    max_concurrent = db.PositiveBigIntegerField(null=True, blank=True)
    priority = db.CharField(max_length=16, default="normal")  # a bus.catalog.Priority
    expires_at = db.DateTimeField(null=True, blank=True)
    revoked_at = db.DateTimeField(null=True, blank=True)  # the row stays, to name past usage
    created_at = db.DateTimeField(auto_now_add=True)

    secret: str | None = None  # known only to the instance that made it

    def __str__(self) -> str:
        return self.name

    @classmethod
    def issue(cls, **fields: Any) -> "DevKey":
        key = cls(**fields)
        key.rotate()
        return key

    @classmethod
    def unrevoked(cls) -> db.QuerySet["DevKey"]:
        keys = cls.objects.filter(revoked_at=None)
        return keys.select_related("tenant", "owner").prefetch_related("allowed__alias")

    @classmethod
    def only(cls, pk: int | str | None) -> db.Q:
        """A filter for one key, or with None for the keys that are created from now on."""
        if pk is None:
            return db.Q(pk__gt=cls.objects.aggregate(last=db.Max("pk", default=0))["last"])
        return db.Q(pk=pk)

    @classmethod
    def owned_by(cls, user: int | str | None) -> db.Q:
        """A filter for one user's keys. None is a user who is yet to be created, and has none."""
        return db.Q(owner=user) if user else NO_KEYS

    @property
    def effective_priority(self) -> str:
        owner_role = self.owner.role if self.owner else None
        return effective_priority(self.priority, owner_role, self.tenant.max_priority)

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()

    def rotate(self) -> None:
        """Generates a new secret, and saves the key."""
        self.secret = f"sk-ace-{secrets.token_hex(24)}"
        self.digest, self.hint = credential_digest(self.secret), f"sk-ace-…{self.secret[-4:]}"
        self.save()

    def revoke(self) -> None:
        """Revokes the key, and deletes its routing rules so that they cannot block that."""
        self.rules.all().delete()
        self.revoked_at = timezone.now()
        self.save(update_fields=["revoked_at"])
