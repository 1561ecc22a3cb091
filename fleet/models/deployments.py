"""Models that the fleet's own workers run."""

from typing import Any

from django.db import models

from fleet.models.destinations import Destination


class Deployment(models.Model):
    """It has no name of its own, and ends with its destination."""

    destination = models.OneToOneField(Destination, models.CASCADE, related_name="deployment")
    model = models.CharField(max_length=1000)
    replicas = models.PositiveIntegerField(default=1)
    runtime = models.CharField(max_length=32, default="ace")
    worker = models.CharField(max_length=200, blank=True, default="")  # blank: any
    options = models.JSONField(default=dict)  # those that bus.runtimes lists for its runtime
    placed_on = models.JSONField(default=list)  # the worker of each replica that has one
    made_by_up = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Its destination speaks its runtime's dialect."""
        self.destination.engine = self.runtime
        self.destination.save(update_fields=["engine"])
        super().save(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.destination.name

    def engine_name(self, replica: int) -> str:
        return f"{self.name}-{replica}"
