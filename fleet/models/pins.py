"""Prefixes that an alias's engines must keep, and how each engine has taken each one."""

import secrets

from django.db import models

from fleet.models.routing import ModelAlias
from fleet.models.tenants import Tenant


class Pin(models.Model):
    """A prefix that engines must keep. It is the only prompt text that control stores."""

    name = models.CharField(max_length=200, blank=True, default="")
    model_alias = models.ForeignKey(ModelAlias, models.PROTECT, related_name="pins")
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="pins")
    encrypted_prefix = models.TextField()  # JSON: `messages`, and perhaps `tools`
    fingerprint = models.CharField(max_length=64)  # keyed, so that no guess can be checked
    message_count = models.PositiveIntegerField()
    tool_count = models.PositiveIntegerField()
    ttl_seconds = models.PositiveIntegerField(null=True, blank=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"pin “{self.name}”" if self.name else f"pin {self.pk}"


def new_hold() -> str:
    return f"pin-{secrets.token_hex(8)}"


class CopyState(models.TextChoices):
    WARMING = "warming"
    PINNED = "pinned"
    WARM = "warm"  # prefilled by an engine that cannot pin
    REFUSED = "refused"
    FAILED = "failed"


class PinCopy(models.Model):
    """A pin on one endpoint. The row is written before the warm-up and deleted after the unpin,
    so an outage cannot leave an engine with a pin that control does not know of."""

    pin = models.ForeignKey(Pin, models.SET_NULL, related_name="copies", null=True)
    endpoint = models.CharField(max_length=2000)
    hold = models.CharField(max_length=32, default=new_hold)  # the engine's name for it
    terms = models.CharField(max_length=300, blank=True)  # see `Target.terms`
    state = models.CharField(max_length=16, choices=CopyState, default=CopyState.WARMING)
    detail = models.TextField(blank=True, default="")
    tokens = models.PositiveBigIntegerField(null=True)
    due_at = models.FloatField(null=True, default=0.0)  # of the next warm-up; None: never

    def __str__(self) -> str:
        return f"{self.hold} on {self.endpoint}"
