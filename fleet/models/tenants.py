"""Tenants: the teams whose keys share a cache, limits and a budget."""

import secrets

from django.db import models as db

DEFAULT_TENANT = "default"


class Limited(db.Model):
    """The limits that a dev key and a tenant both have. A null limit is no limit."""

    rpm = db.PositiveBigIntegerField(null=True, blank=True)
    tpm = db.PositiveBigIntegerField(null=True, blank=True)
    budget = db.FloatField(null=True, blank=True)
    budget_period = db.CharField(max_length=8, default="month")  # a bus.spending.Period

    class Meta:
        abstract = True

    @property
    def models(self) -> list[str]:
        """The names and wildcards that it may ask for. With none, it may ask for any."""
        allowed = self.allowed.all() if self.pk else ()  # type: ignore[attr-defined]
        return list(dict.fromkeys(map(str, allowed)))


def new_namespace() -> str:
    return secrets.token_hex(16)


class Tenant(Limited):
    name = db.CharField(max_length=200, unique=True)
    # The source of its cache salt. A tenant that takes over another's name thus inherits nothing.
    namespace = db.CharField(max_length=200, default=new_namespace)
    groups = db.JSONField(default=list, blank=True)  # the identity provider's
    max_priority = db.CharField(max_length=16, default="normal")  # of the keys that members make

    def __str__(self) -> str:
        return self.name

    @classmethod
    def named(cls, name: str) -> "Tenant":
        return cls.objects.get_or_create(name=name)[0]
