"""Models that the fleet's own workers run."""

from typing import Any

from django.db import models

from bus.catalog import Role
from bus.presence import WorkerHeartbeat
from fleet.models.destinations import Destination


class Deployment(models.Model):
    """A model that workers host. It takes its destination's name, and is deleted with it."""

    destination = models.OneToOneField(Destination, models.CASCADE, related_name="deployment")
    model = models.CharField(max_length=1000)
    replicas = models.PositiveIntegerField(default=1)
    last_replicas = models.PositiveIntegerField(default=1)  # the latest count that was not 0
    runtime = models.CharField(max_length=32, default="ace")
    worker = models.CharField(max_length=200, blank=True, default="")  # blank: any
    options = models.JSONField(default=dict)  # see fleet.serializers.options
    resolved = models.JSONField(default=dict)  # what control worked out from the model's files
    idle_seconds = models.PositiveIntegerField(null=True)  # before it sleeps; None: never
    placed_on = models.JSONField(default=list)  # the worker of each replica that has one
    made_by_up = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Also notes the count to start with, and sets the destination's dialect."""
        self.last_replicas = self.replicas or self.last_replicas
        self.destination.engine = self.runtime
        self.destination.save(update_fields=["engine"])
        super().save(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.destination.name

    @property
    def uid(self) -> str:
        """No other deployment has it. The id alone may recur after a restore."""
        return f"{self.pk}-{int(self.created_at.timestamp())}"

    def engine_name(self, replica: int) -> str:
        return f"{self.name}-{replica}"

    @property
    def resolved_runtime(self) -> str:
        return self.resolved.get("runtime") or self.runtime

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The options that its replicas run with: those chosen for it, under those given."""
        given = {name: value for name, value in self.options.items() if value is not None}
        return {**self.resolved.get("options", {}), **given}

    @property
    def gpus(self) -> int:
        """How many devices each replica spans."""
        return self.resolved_options.get("gpus") or 1

    @property
    def needed_bytes(self) -> int:
        """The free memory that a replica needs on each of its devices. 0 while it is not known."""
        return self.resolved.get("needed_bytes") or 0

    def is_allowed_on(self, worker: WorkerHeartbeat) -> bool:
        """Whether the worker's own settings let it run a replica."""
        return self.resolved_runtime in worker.runtimes

    @property
    def prefill_replicas(self) -> int:
        return self.options.get("prefill_replicas") or 0

    @property
    def starting_replicas(self) -> int:
        """How many Start runs: as many as before the stop, and at least one that decodes."""
        return max(self.last_replicas, self.prefill_replicas + 1)

    def role(self, replica: int) -> Role:
        """The first replicas prefill, so scaling adds and removes those that decode."""
        if not self.prefill_replicas:
            return "both"
        return "prefill" if replica < self.prefill_replicas else "decode"
