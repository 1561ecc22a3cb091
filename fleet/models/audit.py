"""The audit log: who changed what, and when."""

from django.db import models


class AuditEntry(models.Model):
    """Holds names, not foreign keys: an entry outlives whatever it mentions."""

    at = models.DateTimeField(db_index=True)
    user = models.CharField(max_length=150, blank=True)  # blank: a command on the fleet's machine
    token = models.CharField(max_length=200, blank=True)
    via = models.CharField(max_length=16)  # console, api, sso or command
    action = models.CharField(max_length=16)
    kind = models.CharField(max_length=32)
    name = models.TextField()
    before = models.JSONField(null=True)  # only the fields that differ
    after = models.JSONField(null=True)

    def __str__(self) -> str:
        return f"{self.action} {self.kind} {self.name}"
