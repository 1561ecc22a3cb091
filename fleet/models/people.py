"""Who may sign in: users, and the tokens that their scripts carry."""

import secrets
from collections.abc import Collection
from typing import Any

from django.contrib.auth.models import AbstractUser
from django.db import models

from bus.secret import credential_digest
from fleet.models.keys import DevKey
from fleet.models.tenants import Tenant

ADMIN = "admin"  # the local user that the first start creates


class Role(models.TextChoices):
    ADMIN = "admin", "Admin"
    READ_ONLY = "read_only", "Read-only"
    MEMBER = "member", "Member"


class User(AbstractUser):
    role = models.CharField(max_length=16, choices=Role, default=Role.READ_ONLY)
    tenants = models.ManyToManyField(Tenant, related_name="members")
    # Who they are at the identity provider. Both are blank for a local account.
    issuer = models.CharField(max_length=500, blank=True, default="")
    subject = models.CharField(max_length=255, blank=True, default="")

    class Meta:
        verbose_name = "user"
        verbose_name_plural = "users"
        constraints = (
            models.UniqueConstraint(
                fields=["issuer", "subject"], condition=~models.Q(issuer=""), name="one_identity"
            ),
        )

    @classmethod
    def named(cls, typed: str) -> "User | None":
        """The user of this name, in any case. SQLite's `iexact` would know only ASCII."""
        name = cls.normalize_username(typed)
        if exact := cls.objects.filter(username=name).first():
            return exact
        stored = cls.objects.values_list("username", flat=True)
        alike = [each for each in stored if each.casefold() == name.casefold()]
        return cls.objects.get(username=alike[0]) if alike else None

    @property
    def can_edit(self) -> bool:
        return self.role == Role.ADMIN

    @property
    def is_member(self) -> bool:
        return self.role == Role.MEMBER

    @property
    def is_last_admin(self) -> bool:
        """Only local accounts count: one of them must be able to sign in without the provider."""
        others = User.objects.filter(role=Role.ADMIN, issuer="").exclude(pk=self.pk)
        return self.can_edit and not self.issuer and not others.exists()

    @property
    def tenant_names(self) -> list[str]:
        return sorted(tenant.name for tenant in self.tenants.all()) if self.pk else []

    @property
    def live_keys(self) -> models.QuerySet[DevKey]:
        return self.keys.filter(revoked_at=None)

    def set_tenants(self, tenants: Collection[Tenant]) -> None:
        """Also revokes the user's keys in each tenant that they leave."""
        for key in self.live_keys.filter(tenant__members=self).exclude(tenant__in=tenants):
            key.revoke()
        self.tenants.set(tenants)


class ApiToken(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=200, unique=True)
    role = models.CharField(max_length=16, choices=Role, default=Role.READ_ONLY)
    digest = models.CharField(max_length=64, unique=True)
    hint = models.CharField(max_length=16, blank=True)  # enough of the secret to recognise it by
    created_at = models.DateTimeField(auto_now_add=True)

    secret: str | None = None  # known only to the instance that `issue` returns

    def __str__(self) -> str:
        return self.name

    @classmethod
    def issue(cls, **fields: Any) -> "ApiToken":
        token = cls(**fields)
        token.secret = f"ace-{'admin' if token.role == Role.ADMIN else 'read'}-"
        token.secret += secrets.token_hex(24)
        token.digest, token.hint = credential_digest(token.secret), f"…{token.secret[-4:]}"
        token.save()
        return token

    @classmethod
    def usable(cls) -> models.QuerySet["ApiToken"]:
        """A token sees the whole fleet, so it stops working while its owner is a member."""
        tokens = cls.objects.filter(user__is_active=True).exclude(user__role=Role.MEMBER)
        return tokens.select_related("user")

    @classmethod
    def from_authorization(cls, header: str) -> "ApiToken | None":
        """The token in an `Authorization: Bearer` header."""
        scheme, _, secret = header.strip().partition(" ")
        if scheme.lower() != "bearer":
            return None
        return cls.usable().filter(digest=credential_digest(secret.strip())).first()

    @property
    def can_edit(self) -> bool:
        """A token never does more than its owner may."""
        return self.role == Role.ADMIN and self.user.can_edit


class PasswordAttempt(models.Model):
    """A password attempt that has failed, or is still being checked."""

    username_digest = models.CharField(max_length=64)  # people type passwords into that field
    address = models.CharField(max_length=64, db_index=True)
    at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"attempt from {self.address}"
