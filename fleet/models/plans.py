"""Capacity plans: a trace, the fleets to try it on, and what came out."""

from django.db import models


class Plan(models.Model):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"

    name = models.CharField(max_length=200)
    trace = models.BinaryField()  # emptied when the plan ends
    destination = models.CharField(max_length=200, blank=True, default="")  # its name then
    today = models.JSONField(null=True)  # a fleet.planner.today.Today
    block_tokens = models.PositiveIntegerField()
    requests = models.PositiveIntegerField()
    prompt_tokens = models.BigIntegerField()
    distinct_tokens = models.BigIntegerField()  # the cache that would hold all of the trace
    ceiling = models.FloatField()  # the hit rate of that cache
    least_cache_tokens = models.BigIntegerField(default=0)  # a smaller cache refuses some request
    ttft_limit_seconds = models.FloatField(null=True)  # null: agents are not counted
    cache_sizes = models.JSONField()  # tokens, of each engine
    engine_counts = models.JSONField()
    policy = models.CharField(max_length=16)
    routing = models.CharField(max_length=16)
    created_at = models.DateTimeField(auto_now_add=True)

    status = models.CharField(max_length=16, choices=Status, default=Status.QUEUED)
    detail = models.TextField(blank=True, default="")  # why it failed
    progress = models.FloatField(default=0)
    points = models.JSONField(default=list)
    scenarios = models.JSONField(default=list)  # each a fleet.planner.scenarios.Scenario
    today_hit_rate = models.FloatField(null=True)  # simulated, to compare with the measured one
    heard_at = models.DateTimeField(null=True, blank=True)  # the running task's last heartbeat

    def __str__(self) -> str:
        return self.name

    @property
    def ended(self) -> bool:
        return self.status in (self.Status.DONE, self.Status.FAILED)
