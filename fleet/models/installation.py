"""The one row that describes the database itself."""

from django.db import models


class Installation(models.Model):
    secret_fingerprint = models.CharField(max_length=64)
    # Random, and new at each change: unlike a counter, it cannot recur after a restore.
    catalog_version = models.CharField(max_length=32, default="initial")

    def __str__(self) -> str:
        return f"catalog {self.catalog_version}"
