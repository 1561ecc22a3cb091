"""Models that the fleet's own workers run."""

import hashlib
import json
from typing import Any

from django.db import models

from bus.catalog import Role
from bus.presence import WorkerHeartbeat
from bus.runtimes import ACE, AUTO, build_name, is_path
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
    encrypted_env = models.TextField(blank=True, default="")
    env_names = models.JSONField(default=list)
    resolved = models.JSONField(default=dict)  # see fleet.deployments.resolver
    idle_seconds = models.PositiveIntegerField(null=True)  # before it sleeps; None: never
    placed_on = models.JSONField(default=list)  # the worker of each replica that has one
    made_by_up = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Also notes the count to start with, and sets the destination's dialect.

        An edit or a stop drops what was worked out from the model, which is then done again.
        """
        if not self.replicas or self.resolved.get("settings") != self.settings_digest:
            self.resolved = {}
        self.last_replicas = self.replicas or self.last_replicas
        self.destination.engine = self.resolved_runtime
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
    def is_on_disk(self) -> bool:
        return is_path(self.model)

    @property
    def given_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if value is not None}

    @property
    def settings_digest(self) -> str:
        settings = [self.model, self.runtime, self.worker, self.given_options, self.encrypted_env]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @property
    def is_resolved(self) -> bool:
        """A named runtime is sized once. With `auto` there is no runtime until one fits."""
        return bool(self.resolved.get("fits" if self.runtime == AUTO else "needed_bytes"))

    @property
    def resolved_runtime(self) -> str:
        return str(self.resolved["runtime"]) if self.is_resolved else self.runtime

    @property
    def resolved_options(self) -> dict[str, Any]:
        """What its replicas are given. With a named runtime, each worker fills in the rest."""
        is_chosen = self.runtime == AUTO and self.is_resolved
        return dict(self.resolved["options"]) if is_chosen else self.given_options

    @property
    def task(self) -> str:
        """As given, or as found from its model."""
        found = self.resolved.get("options", {})
        return str(self.options.get("task") or found.get("task") or "generate")

    @property
    def gpus(self) -> int:
        """How many devices each replica spans."""
        return self.resolved_options.get("gpus") or 1

    @property
    def needed_bytes(self) -> int:
        """The free memory that a replica needs on each of its devices. 0 while it is not known."""
        return int(self.resolved["needed_bytes"]) if self.resolved.get("fits") else 0

    def is_allowed_on(self, worker: WorkerHeartbeat) -> bool:
        """Whether the worker has the model, and its own settings let it run a replica."""
        has_model = worker.name not in self.resolved.get("workers_without_model", ())
        return has_model and self.may_run_with(self.resolved_runtime, worker)

    def may_run_with(self, runtime: str, worker: WorkerHeartbeat) -> bool:
        has_build = build_name(runtime, self.options.get("build")) in worker.runtimes
        return has_build and (worker.allows_extra_args or not self.has_extras)

    def requirement(self, runtime: str) -> str:
        """What `may_run_with` asks of a worker, in words."""
        name = build_name(runtime, self.options.get("build"))
        flags = [f"--runtime {name}"] * (runtime != ACE) + ["--allow-extra-args"] * self.has_extras
        needs = ["has the `engine` extra installed"] * (runtime == ACE)
        return " and ".join(needs + [f"was started with {' '.join(flags)}"] * bool(flags))

    @property
    def has_extras(self) -> bool:
        return bool(self.encrypted_env or self.options.get("extra_args"))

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
